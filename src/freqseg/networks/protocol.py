"""The interface of the built-in networks. A custom network may omit `tap` and `multiple`."""

from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class SegmentationNetwork(Protocol):
    @property
    def tap(self) -> str:
        """The name of the deepest encoder submodule: the default feature layer of LRFS."""

    @property
    def multiple(self) -> tuple[int, ...]:
        """For each spatial axis, the number that the input size must be divisible by."""

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, C, *spatial) images to (B, K, *spatial) logits."""


@runtime_checkable
class NetworkWithLosses(Protocol):
    def own_losses(self, target: Tensor) -> dict[str, Tensor]:
        """Return weighted loss terms by name, for the latest forward pass in training mode."""
