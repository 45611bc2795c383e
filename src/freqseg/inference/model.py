"""A trained model: loading it, and predicting one scan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from freqseg import io
from freqseg.errors import FreqsegError, emit_warning
from freqseg.hardware import (
    create_autocast_context,
    explain_out_of_memory,
    get_channels_last_format,
    select_device,
    tune_process,
)
from freqseg.inference.arrays import create_image
from freqseg.inference.assessment import assess_prediction, find_required_classes
from freqseg.inference.card import METADATA_FILE, WEIGHTS_FILE, ModelCard, read_metadata
from freqseg.inference.components import remove_islands
from freqseg.inference.custom_network import NetworkSource, extract_logits
from freqseg.inference.ensemble import sort_members, update_mean, validate_members
from freqseg.inference.expected_dice import Certainties, compute_certainties
from freqseg.inference.folds import find_model_directories
from freqseg.inference.mask_statistics import MaskStatistics
from freqseg.inference.messages import list_messages
from freqseg.inference.native import compute_native_classes, compute_native_probabilities
from freqseg.inference.notebook import render_model
from freqseg.inference.prediction import Prediction
from freqseg.inference.probabilities import (
    Probabilities,
    TopTwoProbabilities,
    allocate_probabilities,
    combine_region_logits,
)
from freqseg.inference.trust import compute_voxel_volume
from freqseg.inference.weights import load_network
from freqseg.inference.windows import fit_window_size, predict_sliding_window
from freqseg.io.scans import prepare_image, read_scan_frames

StrPath = str | PathLike[str]

GPU_MEMORY_REMEDY = "Free it, or use --device cpu."


@dataclass
class Model:
    """A network with its metadata. `other_members` are the remaining members of an ensemble."""

    metadata: ModelCard
    network: nn.Module = field(repr=False)
    device: torch.device
    other_members: Sequence[Model] = ()
    warnings: tuple[str, ...] = ()

    def predict(
        self,
        scan: StrPath | io.Image | np.ndarray | Tensor,
        *,
        affine: ArrayLike | None = None,
        spacing: ArrayLike | None = None,
    ) -> Prediction:
        """Return the mask of a file, a directory with one scan, an image from `read_image`, or an array.

        Each warning about the scan, and each reason to review the mask, is issued as a `FreqsegWarning`.

        Args:
            affine: For an array, the 4×4 matrix from its indices to RAS mm, as in nibabel.
            spacing: For an array without an affine, the voxel size in mm along each spatial axis.
        """
        if isinstance(scan, np.ndarray | Tensor):
            frames = [create_image(scan, affine, spacing, self.metadata.preprocessing)]
        elif affine is not None or spacing is not None:
            raise FreqsegError("affine and spacing apply only to a NumPy array or a tensor.")
        elif isinstance(scan, io.Image):
            frames = [prepare_image(scan, self.metadata.network.in_channels)]
        else:
            frames = read_scan_frames(self._find_single_scan(Path(scan)))
        prediction = self.segment_frames(frames)
        for message in list_messages(prediction.warnings, prediction.trust):
            emit_warning(f"{frames[0].path.name}: {message}")
        return prediction

    def segment_frames(self, frames: Sequence[io.Image]) -> Prediction:
        """`segment` each frame of a time series, or the one frame of any other scan."""
        if len(frames) == 1:
            return self.segment(frames[0])
        return Prediction.from_frames([self.segment(frame, cache_probabilities=False) for frame in frames])

    def segment(self, image: io.Image, *, cache_probabilities: bool = True) -> Prediction:
        """`predict` for an image from `read_scan`, without issuing warnings."""
        preprocessing = self.metadata.preprocessing
        with explain_out_of_memory(GPU_MEMORY_REMEDY, f"Crop {image.path}, or allow more."):
            probabilities, component_counts = self._compute_ensemble_probabilities(image)
            mask = self.metadata.labels.decode(compute_native_classes(probabilities, preprocessing, image))
            scan_warnings = dict.fromkeys(
                message
                for member in self._members
                for message in member.metadata.preprocessing.find_warnings(image)
            )
            statistics = MaskStatistics.from_probabilities(probabilities)
            members = [member.metadata for member in self._members]
            certainties = compute_certainties(statistics, find_required_classes(members))
            trust = assess_prediction(
                members, image, probabilities.shape, statistics, component_counts, [*scan_warnings]
            )
        is_cached = cache_probabilities and not isinstance(probabilities, TopTwoProbabilities)
        dense = probabilities if is_cached else None

        def compute_probabilities() -> np.ndarray:
            with explain_out_of_memory(GPU_MEMORY_REMEDY, "Crop the scan, or do without probabilities."):
                exact = dense or self._compute_ensemble_probabilities(image, exact=True)[0]
                return compute_native_probabilities(exact, preprocessing, image)

        messages = (*image.notes, *scan_warnings)
        return Prediction(
            mask, image, messages, trust, self.metadata.labels, compute_probabilities, certainties
        )

    def segment_volume(self, volume: Tensor, voxel_volume: float) -> tuple[np.ndarray, Certainties]:
        """Return this network's encoded mask of a preprocessed (C, D, H, W), and its certainties."""
        metadata, probabilities = self.metadata, self.compute_probabilities(volume)
        remove_islands(
            probabilities,
            {i: metadata.get_min_component_volume(i) / voxel_volume for i in metadata.decoding.single_part},
        )
        statistics = MaskStatistics.from_probabilities(probabilities)
        certainties = compute_certainties(statistics, find_required_classes([metadata]))
        return probabilities.predicted_classes.numpy(), certainties

    def compute_probabilities(
        self, volume: Tensor, *, mirror: bool = True, exact: bool = False
    ) -> Probabilities:
        """Return this network's probabilities for a preprocessed (C, D, H, W).

        Args:
            mirror: False skips the mirrored view, which halves the time.
            exact: Keep every class, however large the volume.
        """
        decoding, labels = self.metadata.decoding, self.metadata.labels
        self.network.eval()
        multiple = getattr(self.network, "multiple", decoding.window)
        window = list(
            map(fit_window_size, decoding.window, volume.shape[-len(multiple) :], multiple, strict=True)
        )
        probabilities = allocate_probabilities(labels, volume.shape[1:], exact)
        if isinstance(probabilities, TopTwoProbabilities):
            volume = volume.half()  # the dtype of training inputs
        boxes = predict_sliding_window(
            self.compute_logits,
            volume,
            window,
            decoding.overlap,
            mirror and decoding.mirror,
            self.device,
            probabilities.class_count,
        )
        with create_autocast_context(
            self.device
        ):  # One context for all windows, so that the weights are cast only once.
            for box, values in boxes:
                probabilities[box] = values
        return probabilities

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return this network's logit of each of `labels.values`, for a batch of preprocessed patches."""
        logits = extract_logits(self.network(images), images, self.metadata.network.classes)
        return combine_region_logits(logits, self.metadata.labels)

    def find_scans(self, inputs: Sequence[Path], exclude: Sequence[Path] = ()) -> list[io.Scan]:
        """Return the scans in `inputs`, with their files grouped into this model's channels."""
        return io.find_scans(
            inputs,
            self.metadata.network.in_channels,
            exclude=exclude,
            channel_names=self.metadata.channel_names,
        )

    def _repr_html_(self) -> str:
        return render_model(self)

    @property
    def _members(self) -> list[Model]:
        return [self, *self.other_members]

    def _compute_ensemble_probabilities(
        self, image: io.Image, *, exact: bool = False
    ) -> tuple[Probabilities, dict[int, int]]:
        """Return the mean probabilities after island removal, and the component counts that it leaves."""
        mean = self.compute_probabilities(self.metadata.preprocessing.prepare_image(image), exact=exact)
        for member_count, member in enumerate(self.other_members, 2):
            update_mean(
                mean,
                member.compute_probabilities(member.metadata.preprocessing.prepare_image(image), exact=exact),
                member_count,
            )
        if not mean.is_finite:
            raise FreqsegError(f"The model's output for {image.path} is not finite. Check the scan's values.")
        min_voxel_counts = {
            index: min(
                member.metadata.get_min_component_volume(index)
                / compute_voxel_volume(image, member.metadata.preprocessing, mean.shape)
                for member in self._members
            )
            for index in self.metadata.decoding.single_part
            if all(index in member.metadata.decoding.single_part for member in self.other_members)
        }
        return mean, remove_islands(mean, min_voxel_counts)

    def _find_single_scan(self, path: Path) -> io.Scan:
        if len(scans := self.find_scans([path])) > 1:
            raise FreqsegError(
                f"{path} holds {len(scans)} scans. Give one, or use freqseg.predict for them all."
            )
        return scans[0]


def load(
    run: StrPath,
    *others: StrPath,
    device: str | torch.device | None = None,
    network: NetworkSource | None = None,
) -> Model:
    """Return the model in a run directory, or the ensemble of several runs or of a run's folds.

    Args:
        device: Defaults to CUDA if it is available.
        network: For runs that trained a custom network: a factory, or an instance, which is copied.
    """
    model = load_model(run, *others, device=device, network=network)
    for message in model.warnings:
        emit_warning(message)
    return model


def load_model(
    *runs: StrPath, device: str | torch.device | None = None, network: NetworkSource | None = None
) -> Model:
    """`load`, without issuing warnings."""
    target_device = select_device(device)
    directories = [directory for run in runs for directory in find_model_directories(Path(run))]
    for directory in directories:
        if not (directory / METADATA_FILE).is_file() or not (directory / WEIGHTS_FILE).is_file():
            raise FreqsegError(
                f"{directory} has no model: it needs {METADATA_FILE} and {WEIGHTS_FILE}. Pass the directory "
                "that `freqseg train` wrote; if that was stopped early, finish it with --resume."
            )
    tune_process()
    members = [(directory, read_metadata(directory)) for directory in directories]
    validate_members(members)
    has_custom_member = any(metadata.network.name == "custom" for _, metadata in members)
    models, messages = [], []
    for directory, metadata in sort_members(members):
        source = None if has_custom_member and metadata.network.name != "custom" else network
        module, is_finished = load_network(directory, metadata, source)
        module.to(target_device, memory_format=get_channels_last_format(metadata.network.dims))  # type: ignore[call-overload]
        models.append(Model(metadata, module, target_device))
        if not is_finished:
            messages.append(
                f"The training of {directory} was stopped early. Finish it with --resume for better masks."
            )
    return replace(models[0], other_members=models[1:], warnings=tuple(messages))
