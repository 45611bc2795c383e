import pytest
import torch

from freqseg.training.optimizers import Muon, Schedule, build_optimizers


@pytest.mark.parametrize("shape", [(8, 6, 3, 3), (24, 4, 1, 1, 1)])
def test_muon_update_has_the_singular_vectors_of_the_gradient_and_unit_singular_values(shape):
    torch.manual_seed(0)
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape) * torch.linspace(0.2, 2, shape[0]).view(-1, *[1] * (len(shape) - 1))
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    Muon([weight], lr=1).step()
    projection = -left.T @ weight.detach().flatten(1) @ right.T
    assert 0.6 < projection.diag().min() < projection.diag().max() < 1.3
    assert (projection - projection.diag().diag()).abs().max() < 0.1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("adam", 2 - 0.1),  # The first step has the length of the rate, whatever is added to the gradient.
        ("adamw", 2 * (1 - 0.1 * 0.5) - 0.1),
        ("sgd", 2 - 0.1 * (1 + 0.9) * (3 + 0.5 * 2)),  # Nesterov's first step is (1 + momentum) gradients.
    ],
)
def test_first_step_matches_the_update_rule(name, expected):
    network = torch.nn.ParameterList([torch.tensor([2.0])])
    (optimizer,) = build_optimizers(
        network, name, learning_rate=0.1, weight_decay=0.5, muon_rate=1, momentum=0.9
    )
    network[0].grad = torch.tensor([3.0])
    optimizer.step()
    assert network[0].item() == pytest.approx(expected)


def test_polynomial_schedule_matches_torch_after_warmup():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    reference = torch.optim.lr_scheduler.PolynomialLR(optimizer, 20, power=0.9)
    schedule = Schedule("polynomial", warmup=0.05)
    assert schedule(0) < 0.1
    for step in range(1, 20):
        optimizer.step()
        reference.step()
        assert schedule(step / 20) == pytest.approx(reference.get_last_lr()[0])
