import pytest
import torch
from torch.nn import functional

from freqseg import CrossEntropyLoss
from freqseg.training.batches import Batch
from freqseg.training.objective import LossTerm, Objective


def test_deep_supervision_halves_the_weights_from_fine_to_coarse():
    generator = torch.Generator().manual_seed(0)
    coarse_target = torch.randint(3, (2, 2, 2), generator=generator)
    targets = [coarse_target.repeat_interleave(n, 1).repeat_interleave(n, 2) for n in (4, 2, 1)]
    heads = [torch.randn(2, 3, size, size, generator=generator) for size in (8, 4, 2)]
    terms = {
        "cross_entropy": LossTerm(CrossEntropyLoss(), 3),
        "width": LossTerm(lambda logits, *_: torch.tensor(logits.shape[-1]), 1, needs_full_resolution=True),
    }
    batch = Batch(torch.zeros(2, 1, 8, 8), targets[0][:, None].float(), [])
    actual, _ = Objective(torch.nn.Identity(), 3, terms)(heads[::-1], batch, 0, 0)
    fine, middle, coarse = map(functional.cross_entropy, heads, targets, strict=True)
    torch.testing.assert_close(actual["cross_entropy"], 3 * (4 * fine + 2 * middle + coarse) / 7)
    assert actual["width"] == pytest.approx(8)
