import pytest
import torch
from torch.nn import functional as F

from freqseg import FreqsegError
from freqseg.networks.bayeseg import BayeSeg
from freqseg.networks.bayeseg_loss import Gaussian, compute_balanced_cross_entropy, compute_variational_loss
from freqseg.regularizers import LRFS


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def compute_published_loss(e, mu_x, l_x, mu_m, l_m, l_z, q):
    """The seven terms as published for a batch of 16, with nothing simplified."""
    kernel = torch.tensor([[0, -0.25, 0], [-0.25, 1, -0.25], [0, -0.25, 0]], dtype=q.dtype)

    def apply_laplacian(values):
        return F.conv2d(values, kernel.expand(values.shape[1], 1, 3, 3), padding=1, groups=values.shape[1])

    def sum_classes(values):
        return values.sum(1, keepdim=True)

    _, class_count, height, width = q.shape
    rho = (5 / (e**2 + 2e-6)).detach()
    upsilon = (
        (4 + class_count) / (sum_classes(q * (apply_laplacian(mu_x) ** 2 + 2 * l_x.exp())) + 2e-8)
    ).detach()
    t = apply_laplacian(q) ** 2 + 2 * l_z.exp()
    omega = (5 / (q.mean((2, 3), keepdim=True) * t + 2e-4)).detach()
    beta = 2 + 0.5 * (omega * t).sum((2, 3), keepdim=True)
    c = (torch.digamma(2 + height * width / 2 + beta) - torch.digamma(beta)).detach()
    terms = [
        rho * e**2,
        mu_m**2,
        l_m.exp() - l_m,
        sum_classes(q.detach() * upsilon * apply_laplacian(mu_x) ** 2),
        16 * (sum_classes(q.detach() * 2 * upsilon * l_x.exp()) - l_x),
        c * omega * apply_laplacian(q) ** 2,
        c * (2 * omega * l_z.exp() - l_z),
    ]
    return sum(term.sum() for term in terms) / rho.sum()


def test_variational_loss_and_gradients_equal_the_published_terms():
    e, mu_x, mu_m = torch.randn(3, 2, 1, 6, 7).double()
    l_x, l_m = -5 * torch.rand(2, 2, 1, 6, 7).double()
    l_z, mu_z = -5 * torch.rand(2, 2, 3, 6, 7).double()
    leaves = [leaf.requires_grad_() for leaf in (e, mu_x, l_x, mu_m, l_m, l_z, mu_z)]
    actual = compute_variational_loss(
        e, Gaussian(mu_x, l_x), Gaussian(mu_m, l_m), Gaussian(mu_z, l_z), mu_z.softmax(1)
    )
    expected = compute_published_loss(*leaves[:-1], mu_z.softmax(1))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, leaves), torch.autograd.grad(expected, leaves))


def test_cross_entropy_equals_torch_with_class_fraction_weights():
    logits, target = torch.randn(2, 4, 5, 6), torch.randint(3, (2, 5, 6))  # class 3 is absent
    target[0, :2] = 255
    valid_labels = target[target != 255]
    expected = F.cross_entropy(
        logits, target, 1 - valid_labels.bincount(minlength=4) / len(valid_labels), ignore_index=255
    )
    soft = F.one_hot(target, 256)[..., :4].movedim(-1, 1).float()
    for encoded_target in (target, target[:, None].byte(), soft):
        torch.testing.assert_close(compute_balanced_cross_entropy(logits, encoded_target), expected)


def test_cross_entropy_handles_single_class_and_fully_ignored_batches():
    logits, target = torch.randn(2, 2, 5, 6), torch.zeros(2, 5, 6, dtype=torch.long)
    torch.testing.assert_close(
        compute_balanced_cross_entropy(logits, target), F.cross_entropy(logits, target)
    )
    assert compute_balanced_cross_entropy(logits, target + 255) == 0
    with pytest.raises(FreqsegError, match="shape"):
        compute_balanced_cross_entropy(logits, target[:1])


@pytest.mark.parametrize(("double_softmax", "expected"), [(True, 1.3133), (False, 30)])
def test_double_softmax_bounds_loss_of_confident_error(double_softmax, expected):
    network = BayeSeg(1, 2, 0.125, double_softmax=double_softmax)
    network.segmenter.head.weight.data.zero_()
    network.segmenter.head.bias.data = torch.tensor([30.0, 0, -20, -20])
    network(torch.randn(2, 1, 32, 32))
    loss = network.own_losses(torch.ones(2, 32, 32, dtype=torch.long))["balanced_ce"]
    assert loss.item() == pytest.approx(expected, rel=0.01)


def test_output_is_stochastic_only_in_training_mode():
    network, images = BayeSeg(1, 2, 0.125), torch.randn(2, 1, 32, 32)
    assert torch.equal(network.eval()(images), network(images))
    with pytest.raises(FreqsegError, match="training mode"):
        network.own_losses(torch.zeros(2, 32, 32))
    assert not torch.equal(network.train()(images), network(images))


def test_lrfs_does_not_change_own_losses():
    network, images, target = BayeSeg(1, 2, 0.125), torch.randn(2, 1, 32, 32), torch.randint(2, (2, 32, 32))
    lrfs = LRFS(network, layer=network.tap)
    network(images)
    torch.manual_seed(1)
    expected = network.own_losses(target)
    lrfs(images)
    torch.manual_seed(1)
    assert network.own_losses(target) == expected
