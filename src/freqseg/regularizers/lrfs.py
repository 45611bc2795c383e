"""Lipschitz regularisation via the frequency spectrum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from freqseg.errors import FreqsegError
from freqseg.regularizers.feature_hooks import FeatureHooks, ForwardPass, collect_tensors, unwrap_model
from freqseg.regularizers.forward_state import ForwardState, has_batch_dependence, protect_buffers
from freqseg.regularizers.kappa import compute_hinge, filter_images, is_lost_in_rounding
from freqseg.spectral.bands import validate_choice
from freqseg.spectral.grids import get_spatial_shape

# Reading a value synchronises the host with an accelerator, so there the checks run once in this many calls.
CHECK_INTERVAL = 100
# On a CPU, a pass without a graph runs in chunks of about this many input values.
CPU_CHUNK_SIZE = 300_000


class LRFS:
    """weight · (relu(κ_high / reference_high − 1) + relu(1 − κ_mid / reference_mid)), averaged over samples.

    κ = ‖Φ(x) − Φ(x_ν)‖ / ‖x − x_ν‖, where x_ν is the image low-passed at ν and Φ is the encoder. From Arslan,
    Guo and Li, "Single-source domain generalization in deep learning segmentation via Lipschitz
    regularization", MICCAI 2024, Eq. 4–7.

    >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
    >>> lrfs = LRFS(model, layer="1")
    >>> images = torch.randn(2, 1, 16, 16)
    >>> total = model(images).square().mean() + lrfs(images)
    >>> total.backward()

    Args:
        model: Any module whose first argument is a (B, C, *spatial) batch. It gains hooks, and nothing else.
        layer: The name of the layer whose output is Φ. Several names give the mean of their penalties.
        encoder: Φ as a callable, in place of `layer`. ForwardPass `model` too if it has running statistics.
        weight: The paper's λ.
        gradient: "both" is the true gradient of κ. "stopped" holds Φ(x_ν) constant, as the paper does: it is
            cheaper, and can diverge.
        scale_free: Divide κ by the centred norm of the features over that of the image, so that the
            references mean the same for any network.
        cutoff_mid, cutoff_high: The two ν, on the scale of `freqseg.spectral.radial_frequency`.
        reference_mid, reference_high: The lower bound of κ_mid and the upper bound of κ_high.
        samples: Use only this many samples from the start of each batch.
        precise: Under autocast, measure a κ in float32 when its two inputs differ so little that half
            precision would inflate it. False saves that extra pass.
        max_growth: Raise an error when κ passes this multiple of its first value or of a reference,
            whichever is larger.

    Attributes:
        kappa_mid, kappa_high: The latest call's mean κ, as detached scalars.
        active_mid, active_high: The fraction of its samples on which each hinge was active.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        layer: str | Sequence[str] | None = None,
        *,
        encoder: Callable[[Tensor], Any] | None = None,
        weight: float = 3e-4,
        gradient: str = "both",
        scale_free: bool = False,
        cutoff_mid: float = 0.3,
        cutoff_high: float = 0.7,
        reference_mid: float = 1.0,
        reference_high: float = 1.0,
        samples: int | None = None,
        precise: bool = True,
        max_growth: float = 1e3,
    ) -> None:
        validate_choice("gradient", gradient, ("both", "stopped"))
        if not 0 < cutoff_mid <= cutoff_high <= 1:
            raise FreqsegError(
                f"0 < cutoff_mid <= cutoff_high <= 1 is required, got {cutoff_mid} and {cutoff_high}."
            )
        if not 0 <= weight < math.inf:
            raise FreqsegError(f"weight must be finite and >= 0, got {weight}.")
        limits = {"reference_mid": reference_mid, "reference_high": reference_high, "max_growth": max_growth}
        for name, value in limits.items():
            if not value > 0:
                raise FreqsegError(f"{name} must be positive, got {value}.")
        if samples is not None and not (isinstance(samples, Integral) and samples > 0):
            raise FreqsegError(f"samples must be a positive integer, got {samples}.")
        self.weight, self.gradient, self.scale_free = weight, gradient, scale_free
        self.cutoff_mid, self.cutoff_high = cutoff_mid, cutoff_high
        self.reference_mid, self.reference_high = reference_mid, reference_high
        self.samples, self.precise, self.max_growth = samples, precise, max_growth
        self.kappa_mid = self.kappa_high = self.active_mid = self.active_high = torch.tensor(math.nan)
        self._call_count, self._first_kappa, self._is_stochastic = 0, 0.0, False
        self._needs_float32: dict[float, bool] = {}

        self._encoder: FeatureHooks | Callable[[Tensor], Any]
        if encoder is None and isinstance(model, nn.Module) and layer is not None and layer not in ([], ()):
            self._encoder = FeatureHooks(unwrap_model(model), [layer] if isinstance(layer, str) else layer)
        elif encoder is not None and layer is None:
            self._encoder = (
                FeatureHooks(unwrap_model(encoder), [""]) if isinstance(encoder, nn.Module) else encoder
            )
        else:
            raise FreqsegError("Give LRFS a model and layer='a.submodule', or else encoder=a_callable.")
        owner = (
            self._encoder.model
            if isinstance(self._encoder, FeatureHooks)
            else getattr(encoder, "__self__", None)
        )
        self._model = owner if isinstance(owner, nn.Module) else model

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(self._encoder, FeatureHooks):
            self._encoder.is_recording = True  # The model was copied with its LRFS, so the copy is in use.

    def remove(self) -> None:
        """Remove the hooks from the model."""
        if isinstance(self._encoder, FeatureHooks):
            self._encoder.remove()

    def __call__(self, images: Tensor, features: Any = None) -> Tensor:
        """Return the penalty for the batch of the latest forward pass, as a float32 scalar.

        Args:
            images: The tensor that was passed to the model. For any other, Φ(x) costs one more pass.
            features: Φ(x), to save that pass when `encoder` is a plain callable.
        """
        get_spatial_shape(images)
        if not images.is_floating_point():
            raise FreqsegError(f"LRFS needs the network's own floating-point input, not {images.dtype}.")
        main, clean_features = None, collect_tensors(features)
        if isinstance(self._encoder, FeatureHooks) and (main := self._encoder.pop_main_pass(images)):
            clean_features = self._encoder.flatten_features(main.features)
        state = main.state if main else ForwardState.capture(images.device)
        is_whole_batch = self.samples is None or self.samples >= len(images)
        has_same_noise = main is not None and is_whole_batch
        if not is_whole_batch and has_batch_dependence(self._model):
            clean_features = []
        images = collect_tensors(images)[0][: self.samples]
        may_synchronise = images.device.type == "cpu" or self._call_count % CHECK_INTERVAL == 0
        self._call_count += 1

        hinges, relative_to = [], images if self.scale_free else None
        terms = (self.cutoff_mid, self.reference_mid, True), (self.cutoff_high, self.reference_high, False)
        with torch.autocast(images.device.type, enabled=False), protect_buffers(self._model) as outputs:
            for cutoff, reference, is_lower_bound in terms:
                filtered_images, distance = filter_images(images, cutoff)
                if self.precise and state.autocast is not None:
                    if may_synchronise:
                        self._needs_float32[cutoff] = is_lost_in_rounding(
                            filtered_images, distance, state.autocast
                        )
                    if self._needs_float32.get(cutoff, True):
                        images, clean_features = images.to(filtered_images), []
                        state = replace(state, autocast=None)
                with torch.set_grad_enabled(torch.is_grad_enabled() and self.gradient == "both"):
                    filtered_features = self._encode_in_chunks(filtered_images.to(images), main, state)
                outputs.extend(filtered_features)
                if not clean_features or (state.is_stochastic and not has_same_noise):
                    clean_features, has_same_noise = self._encode(images, main, state), True
                    outputs.extend(clean_features)
                hinges.append(
                    compute_hinge(
                        clean_features,
                        filtered_features,
                        distance,
                        reference,
                        is_lower_bound=is_lower_bound,
                        relative_to=relative_to,
                    )
                )

        mid, high = hinges
        self.kappa_mid, self.active_mid = mid.kappa, mid.active
        self.kappa_high, self.active_high = high.kappa, high.active
        if may_synchronise:
            self._check_divergence()
        return self.weight * (mid.penalty + high.penalty)

    def _encode_in_chunks(
        self, images: Tensor, main: ForwardPass | None, state: ForwardState
    ) -> list[Tensor]:
        """Split the batch if the features stay equal. Without a graph, each chunk reuses cached memory."""
        chunks = images.chunk(math.ceil(images.numel() / CPU_CHUNK_SIZE))
        is_separable = not (
            self._is_stochastic or has_batch_dependence(self._model) or (main and main.has_extra_arguments)
        )
        if len(chunks) > 1 and is_separable and images.device.type == "cpu" and not torch.is_grad_enabled():
            chunk_features = [self._encode(chunk, main, state) for chunk in chunks]
            self._is_stochastic = state.is_stochastic
            if not self._is_stochastic:
                return [torch.cat(layer_chunks) for layer_chunks in zip(*chunk_features, strict=True)]
        return self._encode(images, main, state)

    def _encode(self, images: Tensor, main: ForwardPass | None, state: ForwardState) -> list[Tensor]:
        with state.replay():
            if isinstance(self._encoder, FeatureHooks):
                features = self._encoder.extract_features(images, main)
            else:
                features = collect_tensors(self._encoder(images))
        if not features or any(f.shape[:1] != images.shape[:1] for f in features):
            shapes = [tuple(f.shape) for f in features]
            raise FreqsegError(f"LRFS needs features with the {len(images)} samples first, not {shapes}.")
        return features

    def _check_divergence(self) -> None:
        kappa = float(torch.maximum(self.kappa_mid, self.kappa_high))
        self._first_kappa = self._first_kappa or kappa
        if not kappa < self.max_growth * max(self._first_kappa, self.reference_mid, self.reference_high):
            remedy = (
                "With gradient='stopped' the step is not the gradient of κ, and can inflate the features. "
                "Use gradient='both', or lower the weight."
                if self.gradient == "stopped"
                else "Check the images for non-finite values, or lower the learning rate or the weight."
            )
            raise FreqsegError(
                f"Training has diverged: LRFS's κ went from {self._first_kappa:.3g} to {kappa:.3g} "
                f"in {self._call_count} calls, at weight {self.weight:g}. {remedy}"
            )
