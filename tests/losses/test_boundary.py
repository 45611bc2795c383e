"""The signed distance transform against SciPy's, and the boundary loss against its formula."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from freqseg import BoundaryLoss
from freqseg.losses import distance_transform, signed_distance


def compute_reference_distance(region, spacing):
    if region.all() or not region.any():
        return np.zeros(region.shape)
    offset = min(1, *(step for step, size in zip(spacing, region.shape, strict=True) if size > 1))
    inside, outside = distance_transform_edt(region, spacing), distance_transform_edt(~region, spacing)
    return np.where(region, offset - inside, outside)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 33), st.sampled_from([0.1, 0.7, 1, 3])), min_size=1, max_size=3))
def test_signed_distance_matches_scipy(axes):
    shape, spacing = zip(*axes, strict=True)
    densities = np.reshape([0, 1, 0.002, 0.05, 0.5, 0.99], (-1, *[1] * len(shape)))
    regions = np.random.default_rng(0).random((len(densities), *shape)) < densities
    actual = signed_distance(torch.from_numpy(regions)[None], spacing)[0].numpy()
    expected = [compute_reference_distance(region, spacing) for region in regions]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    assert (actual[regions] <= 0).all()


def test_signed_distance_is_exact_for_long_lines_in_chunks(monkeypatch):
    monkeypatch.setattr(distance_transform, "CPU_CHUNK_SIZE", 30_000)
    region = np.random.default_rng(0).random((310, 300)) < 1e-4
    actual = signed_distance(torch.from_numpy(region)[None, None], (5, 0.1))[0, 0]
    np.testing.assert_allclose(actual, compute_reference_distance(region, (5, 0.1)), rtol=1e-5, atol=1e-5)


def test_work_per_voxel_grows_logarithmically_with_size():
    class ElementCounter(TorchDispatchMode):
        element_count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            self.element_count += output.numel() if isinstance(output, torch.Tensor) else 0
            return output

    work = {}
    for size in (32, 256):
        with ElementCounter() as counter:
            signed_distance(torch.eye(size)[None, None])
        work[size] = counter.element_count / size**2
    assert work[256] < 2 * work[32]


@pytest.mark.parametrize("convert", [tuple, list, np.array, torch.tensor, lambda x: list(torch.tensor(x))])
def test_boundary_loss_matches_formula_for_any_spacing_type(convert):
    torch.manual_seed(0)
    logits, labels, spacing = torch.randn(2, 3, 9, 11), torch.randint(3, (2, 9, 11)), (2.0, 0.5)
    distances = [
        [compute_reference_distance(label == k, spacing) for k in (1, 2)] for label in labels.numpy()
    ]
    expected = (logits.softmax(1)[:, 1:] * torch.tensor(np.array(distances))).mean().float()
    torch.testing.assert_close(BoundaryLoss(spacing=convert(spacing))(logits, labels), expected)


@pytest.mark.parametrize("spacing", [0.05, 0.4, 1, (3, 0.2)])
def test_ground_truth_minimises_boundary_loss(spacing):
    labels = torch.zeros(1, 16, 16, dtype=torch.long)
    labels[:, 4:12, 3:13] = 1
    probabilities = functional.one_hot(labels).movedim(-1, 1).float().requires_grad_()
    BoundaryLoss(spacing=spacing, activation="none")(probabilities, labels).backward()
    gradient = probabilities.grad[:, 1]
    assert (gradient[labels == 1] <= 0).all() and (gradient[labels == 0] > 0).all()
