"""The network, losses and augmentation that a user passes as Python objects."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import isfinite
from numbers import Real

import torch
from torch import Tensor, nn

from freqseg.data.labels import LabelSpec
from freqseg.errors import FreqsegError
from freqseg.inference.custom_network import NetworkSource
from freqseg.losses.base import SegmentationLoss, merge_invalid_classes
from freqseg.training.batches import AugmentFunction
from freqseg.training.objective import LRFS_METRIC_NAMES, LossFunction, LossTerm

type CustomLosses = Mapping[str, tuple[LossFunction, float]]

UNLABELLED_LOGIT = -30.0  # A probability of 1e-13. Unlike −inf, it gives every loss a finite value.
RESERVED_LOG_COLUMNS = ("step", "seconds", "loss", "validation_dice", "lrfs", *LRFS_METRIC_NAMES)


@dataclass(frozen=True)
class CustomParts:
    """A run stores only `get_names()`, so its files can never cause code to run."""

    network: NetworkSource | None = None
    losses: CustomLosses = field(default_factory=dict)
    augment: AugmentFunction | None = None

    def __post_init__(self) -> None:
        for name, part in (("network", self.network), ("augment", self.augment)):
            if part is not None and not callable(part):
                raise FreqsegError(f"{name} must be callable, got {type(part).__name__}.")
        if isinstance(self.augment, type):
            raise FreqsegError(f"augment must be an instance, got the class {self.augment.__name__}.")
        if not isinstance(self.losses, Mapping):
            raise FreqsegError(
                f'losses must be a dict such as {{"name": (loss, 1.0)}}, got {type(self.losses).__name__}.'
            )
        for name, entry in self.losses.items():
            _validate_loss(name, entry)

    def get_names(self) -> dict[str, str]:
        """Return a description of each part, such as `{"losses.focal": "0.5 × FocalLoss"}`."""
        parts = {"network": self.network, "augment": self.augment}
        names = {key: _get_callable_name(part) for key, part in parts.items() if part is not None}
        for name, (function, weight) in self.losses.items():
            names[f"losses.{name}"] = f"{weight:.12g} × {_get_callable_name(function)}"
        return names

    def build_loss_terms(self, device: torch.device, labels: LabelSpec) -> dict[str, LossTerm]:
        for name, (function, _) in self.losses.items():
            if labels.regions and isinstance(function, SegmentationLoss) and function.activation != "sigmoid":
                raise FreqsegError(f"Some classes overlap, so losses[{name!r}] needs activation='sigmoid'.")
        return {
            name: LossTerm(
                partial(_call_loss, name, _move_to_device(function, device), bool(labels.regions)), weight
            )
            for name, (function, weight) in self.losses.items()
            if weight
        }

    def build_augment(self, device: torch.device) -> AugmentFunction | None:
        return None if self.augment is None else partial(_call_augment, _move_to_device(self.augment, device))


def _validate_loss(name: object, entry: object) -> None:
    if not isinstance(name, str) or not name or name in RESERVED_LOG_COLUMNS:
        raise FreqsegError(
            f"The name of a loss must be a string other than {', '.join(RESERVED_LOG_COLUMNS)}, got {name!r}."
        )
    match entry:
        case [type() as loss_class, _]:
            raise FreqsegError(
                f"losses[{name!r}] must hold an instance, got the class {loss_class.__name__}."
            )
        case [function, Real() as weight] if callable(function):
            if not isfinite(weight) or weight < 0:
                raise FreqsegError(f"The weight of losses[{name!r}] must be finite and >= 0, got {weight}.")
        case _:
            raise FreqsegError(f"losses[{name!r}] must be a (callable, weight) pair, got {entry!r}.")


def _get_callable_name(function: object) -> str:
    if isinstance(function, partial):
        return _get_callable_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _move_to_device[T](function: T, device: torch.device) -> T:
    """Return a copy of a module whose tensors, such as class weights, are on another device."""
    if isinstance(function, nn.Module) and any(
        tensor.device != device for tensor in chain(function.parameters(), function.buffers())
    ):
        return deepcopy(function).to(device)
    return function


def _hide_unlabelled_channels(logits: Tensor, mask: Tensor, has_regions: bool) -> Tensor:
    """Return logits that predict each unlabelled class as absent, so that a loss needs no mask."""
    if has_regions:
        return logits.where(mask, UNLABELLED_LOGIT)
    return merge_invalid_classes(logits, mask).log_softmax(1).nan_to_num(torch.nan, neginf=UNLABELLED_LOGIT)


def _call_loss(
    name: str, function: LossFunction, has_regions: bool, logits: Tensor, target: Tensor, mask: Tensor | None
) -> Tensor:
    if mask is not None:
        logits = _hide_unlabelled_channels(logits, mask, has_regions)
    try:
        value = function(logits, target.to(torch.float32 if has_regions else torch.int64, copy=True))
    except Exception as error:
        description = "float32 memberships of regions" if has_regions else "int64 class indices"
        error.add_note(
            f"losses[{name!r}] was called with float32 logits of shape {tuple(logits.shape)} and "
            f"{description} of shape {tuple(target.shape)}."
        )
        raise
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise FreqsegError(f"losses[{name!r}] must return a scalar tensor, got {_describe_value(value)}.")
    return value.reshape(()).to(logits.device, torch.float32)


def _call_augment(function: AugmentFunction, images: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    result: object = function(images, target.long())
    match result:
        case [Tensor() as new_images, Tensor() as labels] if (
            new_images.ndim == images.ndim
            and new_images.shape[1] == images.shape[1]
            and labels.shape == (len(new_images), 1, *new_images.shape[2:])
        ):
            return new_images.to(images), labels.to(target)
    raise FreqsegError(
        f"augment must return (images, labels) shaped like its inputs, {tuple(images.shape)} and "
        f"{tuple(target.shape)}, got {_describe_value(result)}."
    )


def _describe_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_value, value))})"
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
