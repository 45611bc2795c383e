"""Per-class masks, against formulas that loop over the valid (sample, class) pairs."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from freqseg import BoundaryLoss, CrossEntropyLoss, DiceLoss, FourierLoss, FreqsegError
from freqseg.losses import fourier, signed_distance

SHAPE = (8, 12)
IS_LABELLED = torch.tensor([[1, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 0]]).bool()
LOSSES = {
    "full": FourierLoss,
    "low": partial(FourierLoss, "low", 2),
    "dice": partial(DiceLoss, smooth=0),
    "sample dice": partial(DiceLoss, smooth=0, batch=False),
    "cross-entropy": CrossEntropyLoss,
    "boundary": BoundaryLoss,
}


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(3, 4, *SHAPE, dtype=torch.float64, requires_grad=True), torch.randint(4, (3, *SHAPE))


def encode_one_hot(labels):
    return functional.one_hot(labels, 4).movedim(-1, 1).double()


def list_valid_terms(logits, labels, activation, mask):
    """Return (class index, probability, label, validity) for each sample and class with a valid voxel."""
    probabilities = logits.softmax(1) if activation == "softmax" else logits.sigmoid()
    terms = []
    for p, y, valid in zip(probabilities, encode_one_hot(labels), mask.expand_as(logits), strict=True):
        p, y, valid = list(p), list(y), list(valid)
        if activation == "softmax":
            for k in range(1, 4):
                p[0], y[0], valid[0] = p[0] + p[k] * ~valid[k], y[0] + y[k] * ~valid[k], valid[0] | valid[k]
        terms += [(k, p[k], y[k], valid[k]) for k in range(4) if valid[k].any()]
    return terms


def compute_reference_loss(name, terms, activation, first_class):
    voxel_count = sum(valid.sum() for k, *_, valid in terms if k == 0)
    terms = [term for term in terms if term[0] >= first_class]
    if "dice" in name:
        groups = [[term] for term in terms]
        if name == "dice":
            groups = [[term for term in terms if term[0] == k] for k in {term[0] for term in terms}]
        intersections = [sum((p * y)[valid].sum() for _, p, y, valid in group) for group in groups]
        totals = [sum((p + y)[valid].sum() for _, p, y, valid in group) for group in groups]
        return (1 - 2 * torch.stack(intersections) / torch.stack(totals)).mean()
    if name == "cross-entropy" and activation == "softmax":
        return -sum((y * p.log())[valid].sum() for _, p, y, valid in terms) / voxel_count
    u, v = (torch.fft.fftfreq(size).abs() < 0.25 for size in SHAPE)
    formulas = {
        "full": lambda p, y, valid: (p - y).square() * valid,
        "low": lambda p, y, valid: torch.fft.fft2((p - y) * valid, norm="ortho")[u][:, v].abs().square(),
        "cross-entropy": lambda p, y, valid: -(y * p.log() + (1 - y) * (1 - p).log()) * valid,
        "boundary": lambda p, y, valid: p * signed_distance((y * valid)[None, None])[0, 0] * valid,
    }
    return sum(formulas[name](*term[1:]).sum() for term in terms) / sum(term[3].sum() for term in terms)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("first_class", [0, 1])
@pytest.mark.parametrize("mask_type", ["per sample", "per voxel", "per class"])
def test_loss_and_gradient_match_formula(batch, name, activation, first_class, mask_type, monkeypatch):
    logits, labels = batch
    monkeypatch.setattr(fourier, "CPU_CHUNK_SIZE", 2 * logits[0].numel())
    mask = {
        "per sample": IS_LABELLED[..., None, None],
        "per voxel": torch.rand(logits.shape) > 0.5,
        "per class": IS_LABELLED[1:2, :, None, None],
    }[mask_type]
    terms = list_valid_terms(logits, labels, activation, mask)
    expected = compute_reference_loss(name, terms, activation, first_class)
    (expected_gradient,) = torch.autograd.grad(expected, logits)
    loss = LOSSES[name](activation=activation, include_background=not first_class)
    for target in (labels, encode_one_hot(labels)):
        actual = loss(logits, target, mask)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(torch.autograd.grad(actual, logits)[0], expected_gradient)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_class_mask_combines_with_ignore_index(batch, name, activation):
    logits, labels = batch
    is_labelled_voxel, class_mask = torch.rand(labels.shape) > 0.3, IS_LABELLED[..., None, None]
    loss = LOSSES[name](activation=activation, ignore_index=255)
    actual = loss(logits, labels.where(is_labelled_voxel, 255), class_mask)
    torch.testing.assert_close(actual, loss(logits, labels, class_mask & is_labelled_voxel[:, None]))
    torch.testing.assert_close(loss(logits, labels, torch.ones(3, 4, 1, 1)), loss(logits, labels))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("low_logit", [-40, -math.inf])
def test_predicting_unlabelled_class_on_background_is_not_penalised(name, low_logit):
    labels, mask = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 0]]), torch.tensor([[[1], [1], [0]]])

    def compute_loss(predicted):
        logits = torch.where(functional.one_hot(predicted, 3).mT > 0, 0.0, low_logit).requires_grad_()
        loss = LOSSES[name]()(logits, labels, mask)
        assert torch.autograd.grad(loss, logits)[0].isfinite().all()
        return loss

    torch.testing.assert_close(compute_loss(torch.tensor([[2, 2, 0, 0, 1, 1, 1, 2]])), compute_loss(labels))


def test_sigmoid_target_may_hold_any_value_for_invalid_class(batch):
    logits, labels = batch
    loss, mask, target = DiceLoss(activation="sigmoid"), IS_LABELLED[..., None, None], encode_one_hot(labels)
    torch.testing.assert_close(loss(logits, target.where(mask, math.nan), mask), loss(logits, target, mask))


def test_unreduced_fourier_loss_is_zero_for_invalid_classes(batch):
    class_losses = FourierLoss("low", 2, reduction="none")(*batch, IS_LABELLED[..., None, None])
    assert torch.equal(class_losses > 0, IS_LABELLED)


@pytest.mark.parametrize(
    ("activation", "mask_shape", "message"),
    [
        ("auto", (3, 4), "broadcast to"),
        ("auto", (3, 2, 1, 1), "broadcast to"),
        ("none", (3, 4, 1, 1), "ambiguous"),
    ],
)
def test_invalid_mask_raises(batch, activation, mask_shape, message):
    with pytest.raises(FreqsegError, match=message):
        DiceLoss(activation=activation)(*batch, torch.ones(mask_shape))
