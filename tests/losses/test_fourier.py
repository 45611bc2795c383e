"""FourierLoss against the paper's equations, implemented in float64 with explicit DFT sums."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from freqseg import FourierLoss, FreqsegError, FreqsegWarning, fourier_loss
from freqseg.losses import fourier
from freqseg.spectral import transforms

BANDS = [("full", "symmetric"), ("high", "shifted")]
BANDS += [(band, window) for band in ("low", "high") for window in ("symmetric", "corner")]


def create_batch(shape, class_count=3, batch_size=2):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(batch_size, class_count, *shape, generator=generator)
    return logits.requires_grad_(), torch.randint(class_count, (batch_size, *shape), generator=generator)


def encode_one_hot(labels, class_count):
    return functional.one_hot(labels, class_count).movedim(-1, 1).double()


def create_loss(band, divisor, **options):
    return FourierLoss(band, None if band == "full" else divisor, **options)


def compute_dft(values):
    """Eq. 1."""
    values = values.to(torch.complex128)
    for dim in range(2, values.ndim):
        index = torch.arange(values.shape[dim], dtype=torch.float64)
        matrix = torch.exp(-2j * math.pi * torch.outer(index, index) / len(index))
        values = (values.movedim(dim, -1) @ matrix).movedim(-1, dim)
    return values


def list_band_indices(n, band, window, divisor):
    """The indices of one axis of the raw spectrum."""
    if band == "full" or divisor == 1 or n == 1:
        return list(range(n))
    if window == "corner":
        return list(range(n // divisor) if band == "low" else range(n - n // divisor, n))
    if window == "shifted":
        return torch.fft.fftshift(torch.arange(n))[n - n // divisor :].tolist()
    f = [Fraction(min(u, n - u), n) for u in range(n)]
    edge = Fraction(1, 2 * divisor)
    return [u for u in range(n) if (f[u] < edge if band == "low" else f[u] >= Fraction(1, 2) - edge)]


def compute_error_power(logits, labels):
    error = compute_dft(encode_one_hot(labels, logits.shape[1])) - compute_dft(logits.double().softmax(1))
    return error.real**2 + error.imag**2


def compute_reference_loss(logits, labels, band, window, divisors):
    """Eq. 3–5."""
    terms = compute_error_power(logits, labels)
    for dim, divisor in enumerate(divisors, start=2):
        terms = terms.index_select(
            dim, torch.tensor(list_band_indices(terms.shape[dim], band, window, divisor))
        )
    return terms.sum()


def assert_loss_and_gradient_close(actual, expected, logits):
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-9)
    gradient, expected_gradient = (torch.autograd.grad(loss, logits)[0] for loss in (actual, expected))
    assert (gradient - expected_gradient).abs().max() <= 1e-4 * expected_gradient.abs().max() + 1e-9


@pytest.fixture(params=[0, 10**6], ids=["fft", "matrices"])
def algorithm(request, monkeypatch):
    monkeypatch.setattr(transforms, "MAX_MATRIX_BIN_COUNT", request.param)
    transforms._build_cached_transform.cache_clear()
    yield
    transforms._build_cached_transform.cache_clear()


@pytest.mark.parametrize(("band", "window"), BANDS)
@pytest.mark.parametrize(("shape", "divisors"), [((17,), (4,)), ((16, 15), (2, 3)), ((5, 9, 12), (1, 2, 4))])
def test_fft_and_matrix_algorithms_match_equations(algorithm, band, window, shape, divisors):
    logits, labels = create_batch(shape)
    actual = create_loss(band, divisors, window=window, reduction="sum")(logits, labels)
    assert_loss_and_gradient_close(
        actual, compute_reference_loss(logits, labels, band, window, divisors), logits
    )


@pytest.mark.parametrize("shape", [(200, 24), (24, 200), (96, 6, 96)])
def test_mixed_algorithms_and_chunked_batch_match_equations(shape, monkeypatch):
    logits, labels = create_batch(shape, batch_size=3)
    monkeypatch.setattr(fourier, "CPU_CHUNK_SIZE", 2 * logits[0].numel())
    actual = FourierLoss("low", 2, reduction="sum")(logits, labels)
    assert_loss_and_gradient_close(
        actual, compute_reference_loss(logits, labels, "low", "symmetric", [2] * len(shape)), logits
    )


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(BANDS),
    st.lists(st.tuples(st.integers(1, 14), st.integers(1, 5)), min_size=1, max_size=3),
    st.integers(2, 4),
)
def test_any_shape_matches_equations_or_raises_for_empty_band(band_window, axes, class_count):
    (band, window), (shape, divisors) = band_window, zip(*axes, strict=True)
    logits, labels = create_batch(shape, class_count)
    loss = create_loss(band, divisors, window=window, reduction="sum")
    if all(list_band_indices(n, band, window, divisor) for n, divisor in axes):
        assert_loss_and_gradient_close(
            loss(logits, labels), compute_reference_loss(logits, labels, band, window, divisors), logits
        )
    else:
        with pytest.raises(FreqsegError, match="empty"):
            loss(logits, labels)


U, V = torch.meshgrid(*(torch.fft.fftfreq(n, dtype=torch.float64).abs() for n in (21, 26)), indexing="ij")


def compute_cosine_edge(f, start, end):
    return torch.cos(((f - start) / (end - start)).clamp(0, 1) * math.pi / 2) ** 2


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({"divisor": 2, "window": "radial"}, U.hypot(V) < 0.25),
        ({"band": "high", "divisor": 4, "window": "radial"}, U.hypot(V) >= 0.375),
        ({"band": "pass", "divisor": 2, "inner_divisor": 5}, (U.maximum(V) < 0.25) & (U.maximum(V) >= 0.1)),
        ({"band": "low", "cutoff_mm": 8, "spacing": [2, 1]}, (U < 0.25) & (V < 0.125)),
        (
            {"band": "pass", "window": "radial", "cutoff_mm": 5, "inner_cutoff_mm": 20, "spacing": [2, 1]},
            ((U / 2).hypot(V) < 1 / 5) & ((U / 2).hypot(V) >= 1 / 20),
        ),
        (
            {"band": "low", "divisor": 2, "roll_off": 0.5},
            compute_cosine_edge(U, 0.125, 0.375) * compute_cosine_edge(V, 0.125, 0.375),
        ),
        ({"frequency_weights": [[0.1, 1], [0.3, 5]]}, 1 + 20 * (U.hypot(V).clamp(0.1, 0.3) - 0.1)),
        ({"frequency_weights": [[0, 0], [0.2, 2], [2, 20]], "spacing": 0.5}, 20 * U.hypot(V)),
    ],
)
def test_extended_bands_match_explicit_weights(algorithm, options, weight):
    logits, labels = create_batch((21, 26))
    actual = fourier_loss(logits, labels, reduction="sum", **options)
    assert_loss_and_gradient_close(actual, (compute_error_power(logits, labels) * weight).sum(), logits)


@pytest.mark.parametrize("spacing", [0.5, 1.0, 2.0])
def test_cutoff_mm_selects_same_wavelengths_at_any_spacing(spacing):
    position = torch.arange(0, 96, spacing)
    waves = 0.2 * torch.cos(2 * torch.pi * position / 16) + 0.3 * torch.cos(2 * torch.pi * position / 8)
    loss = FourierLoss("low", cutoff_mm=12, spacing=spacing, activation="none")
    actual = loss(0.5 + waves[None, None], torch.full((1, 1, len(position)), 0.5))
    assert actual.item() == pytest.approx(0.2**2 / 2, rel=1e-4)


@pytest.mark.parametrize("class_count", [2, 4])
def test_full_band_equals_mean_squared_error_of_valid_voxels(class_count):
    logits, labels = create_batch((7, 9), class_count)
    errors = (logits.softmax(1) - encode_one_hot(labels, class_count)) ** 2
    assert_loss_and_gradient_close(FourierLoss()(logits, labels), errors.mean(), logits.requires_grad_())
    labels[0, :4] = 255
    expected = errors.movedim(1, -1)[labels != 255].mean()
    assert FourierLoss(ignore_index=255)(logits, labels).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("first_class", [0, 1])
def test_reductions_class_weights_and_background(class_count, first_class):
    logits, labels = create_batch((8, 8), class_count)
    weights, rows = [0.5, 2.0, 3.0][:class_count], list_band_indices(8, "low", "symmetric", 2)
    expected = (
        compute_error_power(logits, labels)[:, :, rows][..., rows].sum((2, 3)) * torch.tensor(weights) / 64**2
    )
    expected = expected[:, first_class:].float()
    options = {"band": "low", "divisor": 2, "class_weights": weights, "include_background": not first_class}
    torch.testing.assert_close(fourier_loss(logits, labels, reduction="none", **options), expected)
    assert_loss_and_gradient_close(fourier_loss(logits, labels, **options), expected.mean(), logits)


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize("activation", ["sigmoid", "none", "auto"])
def test_soft_targets_need_not_sum_to_one(class_count, activation):
    logits, _ = create_batch((8, 9), class_count)
    target = logits.detach().flip(0).sigmoid()
    predicted = logits.softmax(1) if activation == "auto" and class_count > 1 else logits.sigmoid()
    expected = (
        compute_dft(target - (logits if activation == "none" else predicted))[..., :4, :4]
        .abs()
        .square()
        .sum()
    )
    loss = FourierLoss("low", 2, window="corner", activation=activation, reduction="sum")
    assert_loss_and_gradient_close(loss(logits, target), expected, logits)


def test_only_symmetric_window_is_mirror_invariant():
    logits, labels = create_batch((12, 12))
    for window, is_invariant in (("symmetric", True), ("corner", False)):
        loss = FourierLoss("low", 3, window=window)
        assert torch.isclose(loss(logits, labels), loss(logits.flip(-1), labels.flip(-1))) == is_invariant


@pytest.mark.parametrize(("band", "window"), BANDS)
def test_first_and_second_derivatives(algorithm, band, window):
    logits, labels = create_batch((4, 5), batch_size=1)
    loss, inputs = create_loss(band, 2, window=window, reduction="none"), (logits.double(), labels)
    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)


def test_transform_cached_in_inference_mode_supports_training(algorithm):
    logits, labels = create_batch((8, 8))
    loss = FourierLoss("low", 2, reduction="sum")
    with torch.inference_mode():
        loss(logits, labels)
    assert_loss_and_gradient_close(
        loss(logits, labels), compute_reference_loss(logits, labels, "low", "symmetric", (2, 2)), logits
    )


@pytest.mark.parametrize("band", ["full", "low"])
def test_loss_compiles_as_one_graph(band):
    loss = torch.compile(create_loss(band, 2, reduction="sum"), backend="aot_eager", fullgraph=True)
    for shape in ((12, 9), (10, 90)):
        logits, labels = create_batch(shape)
        assert_loss_and_gradient_close(
            loss(logits, labels), compute_reference_loss(logits, labels, band, "symmetric", (2, 2)), logits
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "mid"}, "band must be one of"),
        ({"band": "low"}, "needs one of divisor and cutoff_mm"),
        ({"band": "low", "divisor": 0}, "at least 1"),
        ({"band": "low", "divisor": (2, 2, 2)}, "3 values"),
        ({"band": "low", "divisor": 2, "window": "shifted"}, "With window='shifted'"),
        ({"band": "low", "divisor": 16, "window": "corner"}, "empty at size"),
        ({"band": "low", "divisor": 2, "window": "corner", "roll_off": 0.1}, "need window"),
        ({"band": "low", "divisor": 2, "inner_divisor": 4}, "need band='pass'"),
        ({"band": "low", "cutoff_mm": 4}, "needs spacing"),
        ({"band": "pass", "divisor": 4, "inner_divisor": 2}, "empty"),
        ({"divisor": 4, "roll_off": 2}, "roll_off"),
        ({"frequency_weights": [1, 2]}, "pairs"),
        ({"band": "full", "divisor": 4}, "divisor=4 has no effect"),
        ({"band": "full", "cutoff_mm": 4, "spacing": 1}, "cutoff_mm=4 has no effect"),
        ({"window": "radial"}, "window='radial' has no effect"),
        ({"roll_off": 0.5}, "roll_off=0.5 has no effect"),
        ({"cutoff_mm": 4, "spacing": torch.ones(2, 2)}, "spacing must be a positive"),
        ({"reduction": "avg"}, "reduction must be"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(FreqsegError, match=message):
        fourier_loss(*create_batch((8, 8)), **options)


def test_unused_spacing_warns():
    with pytest.warns(FreqsegWarning, match="spacing has no effect"):
        FourierLoss("low", 4, spacing=(0.7, 0.7))


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_per_axis_options_accept_arrays(convert):
    options = {"divisor": (1, 2), "inner_cutoff_mm": (16.0, 8.0), "spacing": (2.0, 0.5)}
    converted = {name: convert(values) for name, values in options.items()}
    batch = create_batch((12, 20))
    assert fourier_loss(*batch, "pass", **converted) == fourier_loss(*batch, "pass", **options)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("window", ["symmetric", "corner"])
def test_decoded_scores_hold_exactly_the_trained_frequencies(activation, window):
    logits, _ = create_batch((12, 16))
    is_trained = torch.zeros(12, 16, dtype=torch.bool)
    for u in list_band_indices(12, "low", window, 2):
        for v in list_band_indices(16, "low", window, 2):
            is_trained[u, v] = is_trained[-u, -v] = True
    probabilities = logits.softmax(1) if activation == "softmax" else logits.sigmoid()
    loss = FourierLoss("low", 2, window=window, activation=activation, frequency_weights=[[0, 0], [1, 9]])
    expected = torch.fft.ifft2(torch.fft.fft2(probabilities) * is_trained).real
    torch.testing.assert_close(loss.decode_logits(logits), expected)
    torch.testing.assert_close(FourierLoss(activation=activation).decode_logits(logits), probabilities)


def test_decoding_applies_roll_off():
    logits, _ = create_batch((21, 26))
    gain = compute_cosine_edge(U, 0.125, 0.375) * compute_cosine_edge(V, 0.125, 0.375)
    expected = torch.fft.ifft2(torch.fft.fft2(logits.softmax(1)) * gain).real.float()
    torch.testing.assert_close(FourierLoss("low", 2).decode_logits(logits, roll_off=0.5), expected)
    torch.testing.assert_close(FourierLoss("low", 2, roll_off=0.5).decode_logits(logits), expected)


def test_decoding_band_without_zero_frequency_raises():
    with pytest.raises(FreqsegError, match="band='low' or 'full'"):
        FourierLoss("high", 2).decode_logits(torch.zeros(1, 2, 8, 8))
