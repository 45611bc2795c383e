"""The result of predicting one scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from freqseg import io
from freqseg.data.labels import LabelSpec
from freqseg.errors import FreqsegError
from freqseg.inference.expected_dice import Certainties
from freqseg.inference.notebook import render_prediction
from freqseg.inference.trust import Trust
from freqseg.io.writing import write_mask_frames, write_probability_frames


@dataclass(frozen=True, eq=False)
class Prediction:
    """A mask on the grid of its scan. `np.asarray` returns `array`.

    Attributes:
        array: The user's label values, in the scan's shape and axis order. A time series has frames last.
        image: The scan, or the first frame of a time series.
        warnings: Problems with the scan.
        trust: Whether the mask needs review, and why. None for a model that has no training summary.
        labels: The model's label values and class names.
        certainties: The input of the expected Dice, by class index. Empty for a time series.
    """

    array: np.ndarray = field(repr=False)
    image: io.Image
    warnings: tuple[str, ...]
    trust: Trust | None
    labels: LabelSpec = field(repr=False)
    _compute_probabilities: Callable[[], np.ndarray] = field(repr=False)
    certainties: Certainties = field(default_factory=dict, repr=False)

    @classmethod
    def from_frames(cls, frames: Sequence[Prediction]) -> Self:
        """Stack the predictions of a time series. Its trust is that of the frame that most needs review."""
        trusts = {number: frame.trust for number, frame in enumerate(frames, 1) if frame.trust}
        trust = None
        if trusts:
            number, worst = min(trusts.items(), key=lambda item: item[1].review_order)
            flagged_count = sum(frame_trust.flagged for frame_trust in trusts.values())
            summary = f"{flagged_count} of {len(frames)} frames are flagged, such as frame {number}."
            trust = replace(worst, reasons=(summary, *worst.reasons)) if flagged_count else worst
        callbacks = [frame._compute_probabilities for frame in frames]
        return cls(
            np.stack([frame.array for frame in frames], -1),
            frames[0].image,
            tuple(dict.fromkeys(message for frame in frames for message in frame.warnings)),
            trust,
            frames[0].labels,
            lambda: np.stack([compute_probabilities() for compute_probabilities in callbacks], -1),
        )

    @property
    def is_time_series(self) -> bool:
        return self.array.ndim > self.image.ndim

    @property
    def affine(self) -> np.ndarray:
        return self.image.affine

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def probabilities(self) -> np.ndarray:
        """Return (classes, *shape), in the order of `labels.values`. A large scan is predicted again.

        If classes overlap, there is one channel for each of `labels.regions`, and none for the background.
        """
        return self._compute_probabilities()

    def select_class(self, name: str) -> np.ndarray:
        """Return the boolean mask of one class, including the voxels that it shares with other classes."""
        class_values = self.labels.class_values
        if name not in class_values:
            raise FreqsegError(f"The model has no class {name!r}. Its classes are {list(class_values)}.")
        return np.isin(self.array, class_values[name])

    def save(self, path: str | PathLike[str]) -> None:
        """Write the mask with the scan's header, in the format of the extension of `path`."""
        output_path = self._validate_output_path(path)
        if self.is_time_series:
            write_mask_frames(np.unstack(self.array, axis=-1), self.image, output_path)
        else:
            io.write_mask(self.array, self.image, output_path)

    def save_probabilities(self, path: str | PathLike[str]) -> None:
        """Write the probabilities like `save`, with the classes as channels."""
        output_path = self._validate_output_path(path)
        if self.is_time_series:
            write_probability_frames(np.unstack(self.probabilities(), axis=-1), self.image, output_path)
        else:
            io.write_probabilities(self.probabilities(), self.image, output_path)

    def _repr_html_(self) -> str:
        return render_prediction(self)

    def _validate_output_path(self, path: str | PathLike[str]) -> Path:
        path = Path(path)
        if path.exists() and self.image.path.exists() and path.samefile(self.image.path):
            raise FreqsegError(f"{path} is the scan itself. Save its mask under another name.")
        return path
