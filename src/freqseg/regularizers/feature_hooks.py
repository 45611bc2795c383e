"""Hooks that record an unmodified model's features, and stop a forward pass at the last feature layer."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from freqseg.errors import FreqsegError
from freqseg.regularizers.forward_state import ForwardState


@dataclass
class ForwardPass:
    """One forward pass: its arguments, and the output of each feature layer."""

    images: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keyword: str | None  # The parameter name, if the images were passed by keyword.
    state: ForwardState
    version: int
    features: dict[int, list[Tensor]] = field(default_factory=dict)

    @property
    def has_extra_arguments(self) -> bool:
        return len(self.args) + len(self.kwargs) > 1

    def build_arguments(self, images: Tensor) -> tuple[list[Any], dict[str, Any]]:
        """Return the same arguments with other `images`, truncating per-sample tensors to their length."""

        def truncate(value: Any) -> Any:
            is_per_sample = isinstance(value, Tensor) and value.shape[:1] == self.images.shape[:1]
            return value[: len(images)] if is_per_sample else value

        kwargs = {name: truncate(value) for name, value in self.kwargs.items()}
        if self.keyword:
            return [], {**kwargs, self.keyword: images}
        return [images, *map(truncate, self.args[1:])], kwargs


class _StopForward(BaseException):
    """Stops a pass at the last feature layer. A BaseException, so that `except Exception` lets it through."""


def collect_tensors(output: Any) -> list[Tensor]:
    """Return the floating-point tensors of an arbitrarily nested layer output."""
    if isinstance(output, Tensor):
        plain = output if type(output) is Tensor else output.as_subclass(Tensor)
        return [plain] if output.is_floating_point() else []
    children = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    )
    return [tensor for child in children for tensor in collect_tensors(child)]


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside DistributedDataParallel and torch.compile wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    return unwrap_model(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def _find_layer(model: nn.Module, name: str) -> nn.Module:
    layers = dict(model.named_modules(remove_duplicate=False))
    if name in layers:
        return layers[name]
    names = [n for n in layers if n]
    # Shallow names first: they are the blocks, and a deep network has hundreds of leaves.
    candidates = list(
        dict.fromkeys(get_close_matches(name, names) + sorted(names, key=lambda n: n.count(".")))
    )
    suffix = f" and {len(candidates) - 40} more in model.named_modules()" if len(candidates) > 40 else ""
    raise FreqsegError(f"The model has no layer {name!r}. Candidates: {', '.join(candidates[:40])}{suffix}.")


class FeatureHooks:
    """Hooks on a model's layers. A layer that runs several times in a pass is read the first time."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self.model, self.names = model, tuple(names)
        self.layers = list(dict.fromkeys(_find_layer(model, name) for name in names))
        self.is_recording = True
        self._main_pass: ForwardPass | None = None
        self._active_features: dict[int, list[Tensor]] | None = None  # The feature store of the running pass.
        self._is_extra_pass = False
        self._expects_graph = False  # Whether the running pass started with gradients enabled.
        self._has_lost_graph = False
        self._handles = [
            model.register_forward_pre_hook(self._start_recording, with_kwargs=True, prepend=True),
            *(layer.register_forward_hook(self._record_features) for layer in self.layers),
        ]

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model, such as a weight average, holds no graph and records nothing.
        return {**self.__dict__, "is_recording": False, "_main_pass": None, "_active_features": None}

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._main_pass = [], None

    def pop_main_pass(self, images: Tensor) -> ForwardPass | None:
        """Remove the latest training pass, and return it if its input is `images`, unmodified."""
        main, self._main_pass, self._active_features = self._main_pass, None, None
        is_current = main is not None and main.images is images and main.version == images._version
        return main if is_current and torch.is_grad_enabled() else None

    def flatten_features(self, features: dict[int, list[Tensor]]) -> list[Tensor]:
        if len(features) < len(self.layers) or not all(features.values()):
            raise FreqsegError(
                f"The forward pass gave no features at {' or '.join(map(repr, self.names))}. "
                "Choose a layer that the model calls and that returns tensors, not a ModuleList."
            )
        if self._has_lost_graph:
            raise FreqsegError(
                f"LRFS has no gradient: the model runs {' or '.join(map(repr, self.names))} with gradients "
                "disabled, under torch.no_grad or reentrant activation checkpointing. ForwardPass "
                "use_reentrant=False to checkpoint, or choose a layer outside that block."
            )
        return [tensor for index in sorted(features) for tensor in features[index]]

    def extract_features(self, images: Tensor, main: ForwardPass | None) -> list[Tensor]:
        """Run the model on `images` up to the feature layers, with the other arguments of `main`."""
        if not self._handles:
            raise FreqsegError("This LRFS has been removed from its model. Create a new one.")
        args, kwargs = main.build_arguments(images) if main else ([images], {})
        features: dict[int, list[Tensor]] = {}
        self._active_features, self._is_extra_pass = features, True
        self._expects_graph, self._has_lost_graph = torch.is_grad_enabled(), False
        try:
            self.model._call_impl(*args, **kwargs)  # `__call__` would use the graph of `model.compile()`.
        except _StopForward:
            pass
        finally:
            self._active_features, self._is_extra_pass = None, False
        return self.flatten_features(features)

    def _start_recording(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A compiled pass is not recorded: its rounding and random numbers cannot be replay.
        if torch.compiler.is_compiling() or self._is_extra_pass:
            return
        self._active_features = None
        keyword = None if args else next(iter(inspect.signature(self.model.forward).parameters), None)
        images = args[0] if args else kwargs.get(keyword or "")
        if self.is_recording and torch.is_grad_enabled() and isinstance(images, Tensor):
            self._main_pass = ForwardPass(
                images, args, kwargs, keyword, ForwardState.capture(images.device), images._version
            )
            self._active_features = self._main_pass.features
            self._expects_graph, self._has_lost_graph = True, False

    def _record_features(self, layer: nn.Module, _: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self._active_features is None:
            return
        features, index = self._active_features, self.layers.index(layer)
        if index in features:
            return
        self._has_lost_graph |= self._expects_graph and not torch.is_grad_enabled()
        tensors = features[index] = collect_tensors(output)
        if self._is_extra_pass and len(features) == len(self.layers):
            raise _StopForward
        features[index] = [tensor.clone() for tensor in tensors]  # The next layer may work in place.
        if not self._is_extra_pass and tensors and tensors[0].grad_fn is not None:
            tensors[0].register_hook(self._discard_main_pass)

    def _discard_main_pass(self, _: Tensor) -> None:
        """After the backward pass the graph is freed and the weights will change."""
        self._main_pass = self._active_features = None
