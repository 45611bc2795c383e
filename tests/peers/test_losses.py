"""The losses against MONAI's, and on MONAI's tensors."""

import pytest
import torch
from monai import losses as monai_losses
from monai.data import MetaTensor
from torch.nn import functional

from freqseg import BoundaryLoss, CrossEntropyLoss, DiceLoss, FourierLoss


@pytest.fixture(params=[2, 4], ids=["2 classes", "4 classes"])
def batch(request):
    """Logits, class indices and their one-hot encoding."""
    torch.manual_seed(0)
    labels = torch.randint(request.param, (3, 10, 45))
    one_hot = functional.one_hot(labels).movedim(-1, 1).float()
    return torch.randn(one_hot.shape, requires_grad=True), labels, one_hot


def assert_loss_and_gradient_close(actual, expected, logits):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("is_batch_dice", [True, False])
@pytest.mark.parametrize("include_background", [True, False])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_dice_matches_monai(batch, is_batch_dice, include_background, activation):
    logits, labels, one_hot = batch
    options = {"batch": is_batch_dice, "include_background": include_background}
    actual = DiceLoss(activation=activation, **options)(logits, labels)
    expected = monai_losses.DiceLoss(**{activation: True}, **options)(logits, one_hot)
    assert_loss_and_gradient_close(actual, expected, logits)


@pytest.mark.parametrize(
    "loss", [FourierLoss(), FourierLoss("low", 2), DiceLoss(), CrossEntropyLoss(), BoundaryLoss()], ids=str
)
def test_loss_accepts_meta_tensors(loss, batch):
    logits, labels, _ = batch
    actual = loss(MetaTensor(logits), MetaTensor(labels[:, None].float()))
    assert_loss_and_gradient_close(actual, loss(logits, labels), logits)
