"""The weighted sum of loss terms that training minimises."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import interpolate

from freqseg.inference.custom_network import collect_logits
from freqseg.regularizers import LRFS
from freqseg.training.batches import Batch

type LossFunction = Callable[[Tensor, Tensor], Tensor]
type MaskedLossFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # The third is `Batch.mask`.

LRFS_METRIC_NAMES = ("kappa_mid", "kappa_high", "active_mid", "active_high")


@dataclass(frozen=True)
class LossTerm:
    """A weighted loss.

    Attributes:
        needs_full_resolution: Its options refer to the working grid, as a spacing or a frequency band does.
            Auxiliary logits are upsampled for such a loss; for any other, the target is downsampled.
    """

    function: MaskedLossFunction
    weight: float
    needs_full_resolution: bool = False

    def __call__(self, logits: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        if logits.shape[2:] != target.shape[2:]:
            if self.needs_full_resolution:
                mode = "bilinear" if logits.ndim == 4 else "trilinear"
                logits = interpolate(logits, target.shape[2:], mode=mode)
            else:
                target = interpolate(target.float(), logits.shape[2:], mode="nearest-exact")
        return self.weight * self.function(logits, target, mask)


@dataclass(frozen=True)
class Objective:
    """The named `terms`, the network's `own_losses`, and LRFS.

    LRFS starts at the fraction `lrfs_start` of training, and then runs every `lrfs_interval` steps.
    """

    network: nn.Module
    class_count: int
    terms: Mapping[str, LossTerm]
    lrfs: LRFS | None = None
    lrfs_start: float = 0.0
    lrfs_interval: int = 1

    def close(self) -> None:
        """Remove LRFS's hooks from the network."""
        if self.lrfs:
            self.lrfs.remove()

    def __call__(
        self, output: object, batch: Batch, step: int, fraction_done: float
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the weighted terms for the network's `output`, and further metrics to log."""
        values = self._compute_supervised_terms(output, batch)
        if own_losses := getattr(self.network, "own_losses", None):
            values |= own_losses(batch.target)
        if self.lrfs is None or fraction_done < self.lrfs_start or step % self.lrfs_interval:
            return values, {}
        values["lrfs"] = self.lrfs(batch.images)
        return values, {name: getattr(self.lrfs, name) for name in LRFS_METRIC_NAMES}

    def _compute_supervised_terms(self, output: object, batch: Batch) -> dict[str, Tensor]:
        # Converted once here, rather than in each loss.
        heads = [head.float().contiguous() for head in collect_logits(output, batch.images, self.class_count)]
        if len(heads) == 1:
            return {name: term(heads[0], batch.target, batch.mask) for name, term in self.terms.items()}
        # Deep supervision: the weights halve from the finest output to the coarsest, and sum to 1.
        heads[1:] = sorted(heads[1:], key=Tensor.numel, reverse=True)
        weights = [0.5**level / (2 - 0.5 ** (len(heads) - 1)) for level in range(len(heads))]
        values = {}
        for name, term in self.terms.items():
            first, *others = (
                w * term(head, batch.target, batch.mask) for w, head in zip(weights, heads, strict=True)
            )
            values[name] = sum(others, first)
        return values
