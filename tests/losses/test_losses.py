"""The contract of all losses, and the Dice and cross-entropy losses against reference formulas."""

import math
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn import functional

from freqseg import BoundaryLoss, CrossEntropyLoss, DiceLoss, FourierLoss, FreqsegError

parametrize_losses = pytest.mark.parametrize(
    "create_loss",
    [FourierLoss, partial(FourierLoss, "low", 2), DiceLoss, CrossEntropyLoss, BoundaryLoss],
    ids=["full", "low", "dice", "cross-entropy", "boundary"],
)
parametrize_activations = pytest.mark.parametrize("activation", ["softmax", "sigmoid"])


class TensorSubclass(torch.Tensor):
    pass


@pytest.fixture(params=[2, 4], ids=["2 classes", "4 classes"])
def batch(request):
    """Logits, class indices and their one-hot encoding."""
    torch.manual_seed(0)
    labels = torch.randint(request.param, (3, 10, 45))
    one_hot = functional.one_hot(labels).movedim(-1, 1).float()
    return torch.randn(one_hot.shape, requires_grad=True), labels, one_hot


def compute_gradient(loss, logits):
    return torch.autograd.grad(loss, logits, retain_graph=True)[0]


def assert_loss_and_gradient_close(actual, expected, logits):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradient(actual, logits), compute_gradient(expected, logits))


@parametrize_losses
def test_all_target_encodings_give_equal_loss(create_loss, batch):
    logits, labels, one_hot = batch
    expected = create_loss()(logits, labels)
    float_labels = labels[:, None].float().as_subclass(TensorSubclass)
    for target in (labels[:, None], labels.byte(), float_labels, one_hot, one_hot.bool()):
        torch.testing.assert_close(create_loss()(logits, target), expected)
    torch.testing.assert_close(create_loss(activation="none")(logits.softmax(1), labels), expected)
    actual = create_loss()(logits.as_subclass(TensorSubclass), one_hot)
    assert_loss_and_gradient_close(actual, expected, logits)


@parametrize_losses
@parametrize_activations
@pytest.mark.parametrize("ignored_logit", [7, -math.inf, math.inf])
def test_ignored_voxels_are_excluded_from_loss_and_gradient(create_loss, batch, activation, ignored_logit):
    logits, labels, one_hot = batch
    create_loss, mask = partial(create_loss, activation=activation), torch.rand(labels.shape) > 0.3
    expected = create_loss(ignore_index=-1)(logits, labels.where(mask, -1))
    actual = create_loss()(logits.where(mask[:, None], ignored_logit), labels * mask, mask)
    assert_loss_and_gradient_close(actual, expected, logits)
    assert compute_gradient(expected, logits).movedim(1, -1)[~mask].abs().max() == 0
    actual = create_loss(ignore_index=255)(logits, one_hot.where(mask[:, None], 255))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        create_loss(ignore_index=0)(logits, one_hot), create_loss()(logits, labels, labels != 0)
    )


@parametrize_losses
@parametrize_activations
def test_fully_ignored_batch_gives_zero(create_loss, batch, activation):
    logits, labels, _ = batch
    loss = create_loss(ignore_index=9, activation=activation)
    for value in (loss(logits, torch.full_like(labels, 9)), loss(logits, labels, torch.zeros_like(logits))):
        assert value == 0 and compute_gradient(value, logits).abs().max() == 0


@parametrize_losses
@parametrize_activations
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_masked_logits_give_zero_probability(create_loss, batch, activation, dtype):
    logits, labels, one_hot = batch
    logits, loss = logits.detach().to(dtype).requires_grad_(), create_loss(activation=activation)
    is_masked = (torch.rand(one_hot.shape) > 0.5) & (one_hot == 0)
    expected = loss(logits.masked_fill(is_masked, -80), labels)
    for masked_logit in (-1e4, torch.finfo(dtype).min, -math.inf):
        for target in (labels, one_hot):
            actual = loss(logits.masked_fill(is_masked, masked_logit), target)
            assert_loss_and_gradient_close(actual, expected, logits)


@parametrize_losses
@parametrize_activations
def test_nan_logit_gives_nan_loss(create_loss, batch, activation):
    logits, labels, one_hot = batch
    logits = logits.detach()
    logits[0, 1, 0, 0] = math.nan
    assert all(create_loss(activation=activation)(logits, target).isnan() for target in (labels, one_hot))


@parametrize_losses
@pytest.mark.parametrize("axis", [2, 3, 4])
def test_singleton_axis_does_not_change_loss(create_loss, batch, axis):
    logits, _, one_hot = batch
    actual = create_loss()(logits.unsqueeze(axis), one_hot.unsqueeze(axis))
    assert_loss_and_gradient_close(actual, create_loss()(logits, one_hot), logits)


@parametrize_losses
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_channels_last_keep_float32_precision(create_loss, batch, dtype):
    logits, labels, _ = batch
    half_logits = logits.to(dtype, memory_format=torch.channels_last)
    with torch.autocast("cpu", dtype):
        actual = create_loss()(half_logits, labels)
    expected = create_loss()(half_logits.double(), labels)
    assert actual.dtype == torch.float32 and actual.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(compute_gradient(actual, half_logits), compute_gradient(expected, half_logits))


@parametrize_losses
@parametrize_activations
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_functional_transforms_match_autograd(create_loss, batch, activation, has_mask):
    logits, labels, _ = batch
    loss = create_loss(activation=activation, ignore_index=255 if has_mask else None)
    masks = torch.rand(*logits.shape[:2], 1, 1) > 0.3

    def compute_sample_loss(sample_logits, sample_labels, mask):
        return loss(sample_logits[None], sample_labels[None], mask[None] if has_mask else None)

    actual = torch.vmap(torch.func.grad(compute_sample_loss))(logits, labels, masks)
    expected = compute_gradient(sum(map(compute_sample_loss, logits, labels, masks, strict=True)), logits)
    torch.testing.assert_close(actual, expected)
    sample = logits[0], labels[0], masks[0]
    for transform in (torch.func.grad, torch.func.jacrev):
        torch.testing.assert_close(transform(compute_sample_loss)(*sample), expected[0])
    _, derivative = torch.func.jvp(lambda x: compute_sample_loss(x, *sample[1:]), sample[:1], (logits[1],))
    torch.testing.assert_close(derivative, (expected[0] * logits[1]).sum())


def test_label_out_of_range_raises_under_vmap():
    with pytest.raises(FreqsegError, match="from 0 to 2"):
        torch.vmap(DiceLoss())(torch.zeros(2, 1, 3, 4), torch.tensor([[[0, 1, 2, 0]], [[0, 1, 3, 0]]]))


@parametrize_losses
@parametrize_activations
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu_without_synchronisation(create_loss, batch, activation):
    logits, labels, _ = batch
    loss = create_loss(ignore_index=255, activation=activation)
    arguments = logits, labels, torch.rand(*logits.shape[:2], 1, 1) > 0.3
    cuda_arguments = [tensor.cuda() for tensor in arguments]
    loss(*cuda_arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = loss(*cuda_arguments)
        compute_gradient(actual, cuda_arguments[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual.cpu(), loss(*arguments))


@parametrize_losses
@parametrize_activations
@pytest.mark.parametrize("mask_shape", [None, (2, 3, 1, 1)])
def test_no_value_is_read_from_device(create_loss, activation, mask_shape, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # The meta device has none.
    logits = torch.empty(2, 3, 8, 90, device="meta", requires_grad=True)  # Reading a meta tensor raises.
    labels = torch.empty(2, 8, 90, dtype=torch.long, device="meta")
    mask = mask_shape and torch.empty(mask_shape, device="meta")
    value = create_loss(ignore_index=255, activation=activation)(logits, labels, mask)
    assert compute_gradient(value, logits).shape == logits.shape


@pytest.mark.parametrize("is_batch_dice", [True, False])
@pytest.mark.parametrize("first_class", [0, 1])
def test_dice_matches_formula(batch, is_batch_dice, first_class):
    logits, labels, one_hot = batch
    p, y = logits.softmax(1)[:, first_class:], one_hot[:, first_class:]
    axes = (0, 2, 3) if is_batch_dice else (2, 3)
    expected = (1 - (2 * (p * y).sum(axes) + 0.5) / ((p + y).sum(axes) + 0.5)).mean()
    actual = DiceLoss(batch=is_batch_dice, include_background=not first_class, smooth=0.5)(logits, labels)
    assert_loss_and_gradient_close(actual, expected, logits)


def test_cross_entropy_matches_torch(batch):
    logits, labels, one_hot = batch
    soft_target, weights = 0.8 * one_hot + 0.05, torch.rand(one_hot.shape[1])
    foreground_weights = weights * (torch.arange(len(weights)) > 0)
    labels[1, :5] = -100
    for actual, expected in [
        (CrossEntropyLoss(ignore_index=-100)(logits, labels), functional.cross_entropy(logits, labels)),
        (
            CrossEntropyLoss(ignore_index=-100, class_weights=weights, include_background=False)(
                logits, labels
            ),
            functional.cross_entropy(logits, labels, foreground_weights, reduction="sum")
            / (labels >= 0).sum(),
        ),
        (
            CrossEntropyLoss(class_weights=weights)(logits, soft_target),
            functional.cross_entropy(logits, soft_target, weights),
        ),
        (
            CrossEntropyLoss(activation="sigmoid")(logits, soft_target),
            functional.binary_cross_entropy_with_logits(logits, soft_target),
        ),
    ]:
        assert_loss_and_gradient_close(actual, expected, logits)


@pytest.mark.parametrize(
    ("channel_count", "target", "options", "message"),
    [
        (3, torch.zeros(2, 4, 5), {}, r"not \(2, 4, 5\)"),
        (3, torch.zeros(2, 2, 4, 4), {}, "class indices of shape"),
        (3, torch.full((2, 4, 4), 3), {}, "from 0 to 2.*ignore_index"),
        (3, torch.full((2, 4, 4), -1), {"ignore_index": 255}, "from -1"),
        (3, torch.full((2, 1, 4, 4), 0.5), {}, "integers"),
        (1, torch.full((2, 4, 4), 255), {}, "between 0 and 1"),
        (1, torch.zeros(2, 4, 4), {"activation": "softmax"}, "always 1"),
        (3, torch.zeros(2, 4, 4), {"class_weights": [1, 2]}, "2 values for 3 classes"),
        (2, torch.zeros(2, 4, 4), {"class_weights": [1, math.inf]}, "finite"),
        (2, torch.zeros(2, 4, 4), {"smooth": -1}, "smooth must be"),
    ],
)
def test_invalid_arguments_raise(channel_count, target, options, message):
    with pytest.raises(FreqsegError, match=message):
        DiceLoss(**options)(torch.zeros(2, channel_count, 4, 4), target)


def test_importing_losses_imports_only_torch():
    script = (
        "import sys, torch; before = set(sys.modules); from freqseg import FourierLoss, LRFS, low_pass;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["freqseg"]
