"""Frequency bands, each defined by a weight for every frequency."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from freqseg.errors import FreqsegError, FreqsegWarning
from freqseg.spectral.grids import (
    PerAxis,
    compute_cycle_axes,
    compute_magnitude,
    convert_to_tuples,
    expand_per_axis,
    frequency_axes,
)

_BANDS_BY_PRINTED_WINDOW = {"corner": ("low", "high"), "shifted": ("high",)}


def validate_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise FreqsegError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


@dataclass(frozen=True)
class Band:
    """A weighted set of frequencies, for any size and number of axes.

    Attributes:
        band: "full", "low", "high", or "pass" (a low band without a narrower, inner one). By default
            "low" given a divisor or a cutoff, and otherwise "full".
        divisor: The paper's L or H, for all axes or for each. 1 keeps every frequency of an axis.
        window: "symmetric" is a box around zero and "radial" an ellipse. "corner" is Eq. 4 and 5 as
            printed, and "shifted" is Eq. 5 on the centred spectrum.
        cutoff_mm: The wavelength at the band's edge, in place of `divisor`. Needs `spacing`.
        inner_divisor, inner_cutoff_mm: The low band that "pass" leaves out.
        spacing: Voxel size in mm, in the order of the spatial axes.
        roll_off: Softens each edge to a raised cosine, from (1 − roll_off) to (1 + roll_off) times it.
        frequency_weights: (|f|, weight) points, interpolated linearly, and constant beyond the ends.
            |f| is in cycles per voxel, or per mm given `spacing`.
    """

    band: str | None = None
    divisor: PerAxis | None = None
    window: str = "symmetric"
    cutoff_mm: PerAxis | None = None
    inner_divisor: PerAxis | None = None
    inner_cutoff_mm: PerAxis | None = None
    spacing: PerAxis | None = None
    roll_off: float = 0.0
    frequency_weights: Sequence[Sequence[float]] | None = None

    def __post_init__(self) -> None:
        # A band is a cache key, so it must be hashable.
        for field in fields(self):
            object.__setattr__(self, field.name, convert_to_tuples(getattr(self, field.name)))
        if self.band is None:
            has_edge = self.divisor is not None or self.cutoff_mm is not None
            object.__setattr__(self, "band", "low" if has_edge else "full")
        validate_choice("band", self.band, ("full", "low", "high", "pass"))
        validate_choice("window", self.window, ("symmetric", "radial", *_BANDS_BY_PRINTED_WINDOW))
        if self.band == "full":
            self._validate_full_band()
        else:
            self._validate_edge("", self.divisor, self.cutoff_mm)
        if self.band == "pass":
            self._validate_edge("inner_", self.inner_divisor, self.inner_cutoff_mm)
        elif self.inner_divisor is not None or self.inner_cutoff_mm is not None:
            raise FreqsegError("inner_divisor and inner_cutoff_mm need band='pass'.")
        if not 0 <= self.roll_off <= 1:
            raise FreqsegError(f"roll_off must be between 0 and 1, got {self.roll_off}.")
        if supported_bands := _BANDS_BY_PRINTED_WINDOW.get(self.window):
            validate_choice(f"With window={self.window!r}, band", self.band, supported_bands)
            if self.roll_off or self.cutoff_mm is not None:
                raise FreqsegError("roll_off and cutoff_mm need window='symmetric' or 'radial'.")
        if self.frequency_weights is not None:
            _validate_frequency_weights(self.frequency_weights)
        uses_spacing = (self.cutoff_mm, self.inner_cutoff_mm, self.frequency_weights) != (None, None, None)
        if self.spacing is not None and not uses_spacing:
            warnings.warn(
                "spacing has no effect without cutoff_mm, inner_cutoff_mm or frequency_weights: "
                "a divisor is relative to the voxel grid.",
                FreqsegWarning,
                stacklevel=3,
            )

    def _validate_full_band(self) -> None:
        defaults = {"divisor": None, "cutoff_mm": None, "window": "symmetric", "roll_off": 0}
        for name, default in defaults.items():
            if (value := getattr(self, name)) != default:
                raise FreqsegError(
                    f"{name}={value!r} has no effect with band='full', which keeps every frequency. "
                    f"Remove {name}, or use band='low' or 'high' with a divisor or cutoff_mm."
                )

    def _validate_edge(self, prefix: str, divisor: PerAxis | None, cutoff_mm: PerAxis | None) -> None:
        if (divisor is None) == (cutoff_mm is None):
            raise FreqsegError(f"band={self.band!r} needs one of {prefix}divisor and {prefix}cutoff_mm.")
        if divisor is None and self.spacing is None:
            raise FreqsegError(f"{prefix}cutoff_mm needs spacing, the voxel size in mm.")
        divisors = divisor if isinstance(divisor, tuple) else (divisor,)
        if divisor is not None and not all(
            isinstance(value, int | float) and value >= 1 for value in divisors
        ):
            raise FreqsegError(f"{prefix}divisor must be at least 1, got {divisor!r}.")

    @property
    def is_all_pass(self) -> bool:
        """Whether every frequency has weight 1, so that Parseval's theorem replaces the transform."""
        return self.band == "full" and self.frequency_weights is None

    def compute_gain(self, shape: Sequence[int]) -> Tensor:
        """Return the window times the frequency weights, in rfftn layout, in float64 on the CPU."""
        gain = self.compute_window(shape)
        if self.frequency_weights is not None:
            frequency = compute_magnitude(frequency_axes(shape, self.spacing, device="cpu")).double()
            gain = gain * _interpolate(frequency, self.frequency_weights)
        if torch.compiler.is_compiling():
            torch._assert_async(gain.any(), "The band is empty at this size. Widen it, or use larger images.")
        elif not gain.any():
            raise FreqsegError(
                f"The band ({self}) is empty at size {tuple(shape)}. Widen it, or use larger images. "
                "A divisor of 1 keeps every frequency of a short axis, as in divisor=(1, 4, 4)."
            )
        return gain

    def compute_window(self, shape: Sequence[int]) -> Tensor:
        """Return the gain without `frequency_weights`. An axis of size 1 imposes no condition.

        A real image has the same amplitude at f and −f, so a one-sided window gives 0.5 to each.
        """
        cycles = [axis.double() for axis in compute_cycle_axes(shape, device="cpu")]
        ones = _multiply(torch.ones_like(axis) for axis in cycles)
        if self.band == "full":
            return ones
        if self.window in _BANDS_BY_PRINTED_WINDOW:
            positive = self._compute_printed_window(cycles, shape)
            return (positive + self._compute_printed_window([-axis for axis in cycles], shape)) / 2
        window = _multiply([ones, *self._compute_edges(cycles, shape, self.divisor, self.cutoff_mm)])
        if self.band != "pass":
            return window
        inner_edges = self._compute_edges(cycles, shape, self.inner_divisor, self.inner_cutoff_mm)
        return (window - _multiply([ones, *inner_edges])).clamp(min=0)

    def _compute_printed_window(self, cycles: list[Tensor], shape: Sequence[int]) -> Tensor:
        assert self.divisor is not None
        divisors, selections = expand_per_axis(self.divisor, len(shape), "divisor"), []
        for axis_cycles, size, divisor in zip(cycles, shape, divisors, strict=True):
            index = (axis_cycles + size // 2 if self.window == "shifted" else axis_cycles) % size
            bin_count = size // divisor if size > 1 else 1
            selections.append(index < bin_count if self.band == "low" else index >= size - bin_count)
        return _multiply(selections).double()

    def _compute_edges(
        self, cycles: list[Tensor], shape: Sequence[int], divisor: PerAxis | None, cutoff_mm: PerAxis | None
    ) -> list[Tensor]:
        """Return the factors of a window centred on zero: one for each restricted axis, or one if radial."""
        is_high, axis_count = self.band == "high", len(shape)
        if divisor is not None:
            cutoffs = [
                None if value == 1 else 0.5 - 0.5 / value if is_high else 0.5 / value
                for value in expand_per_axis(divisor, axis_count, "divisor")
            ]
        else:
            assert cutoff_mm is not None and self.spacing is not None
            spacing = expand_per_axis(self.spacing, axis_count, "spacing")
            wavelengths = expand_per_axis(cutoff_mm, axis_count, "cutoff_mm")
            cutoffs = [step / wavelength for step, wavelength in zip(spacing, wavelengths, strict=True)]
        ratios = [
            axis_cycles.abs() / (size * cutoff)
            for axis_cycles, size, cutoff in zip(cycles, shape, cutoffs, strict=True)
            if cutoff and size > 1
        ]
        if ratios and self.window == "radial":
            ratios = [compute_magnitude(ratios)]
        return [1 - gain if is_high else gain for gain in map(self._compute_low_pass_gain, ratios)]

    def _compute_low_pass_gain(self, ratio: Tensor) -> Tensor:
        """`ratio` is frequency / cutoff."""
        if not self.roll_off:
            return (ratio < 1 - 1e-12).double()  # A bin at the cutoff is excluded, however the ratio rounds.
        return (1 - torch.sin(((ratio - 1) / self.roll_off).clamp(-1, 1) * (math.pi / 2))) / 2

    def __str__(self) -> str:
        names = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _multiply(factors: Iterable[Tensor]) -> Tensor:
    return reduce(torch.mul, factors)


def _validate_frequency_weights(points: Sequence[Sequence[float]]) -> None:
    has_pairs = isinstance(points, tuple) and all(isinstance(p, tuple) and len(p) == 2 for p in points)
    if not (
        has_pairs
        and len(points) >= 2
        and all(0 <= value < math.inf for point in points for value in point)
        and all(a[0] < b[0] for a, b in pairwise(points))
    ):
        raise FreqsegError(
            "frequency_weights must be two or more [frequency, weight] pairs with increasing frequencies and "
            f"no negative value, such as [[0, 1], [0.5, 4]], not {points}."
        )


def _interpolate(x: Tensor, points: Sequence[Sequence[float]]) -> Tensor:
    y = torch.full_like(x, points[0][1])
    for (x0, y0), (x1, y1) in pairwise(points):
        y = torch.where(x > x0, y0 + (y1 - y0) * ((x - x0) / (x1 - x0)).clamp(max=1), y)
    return y
