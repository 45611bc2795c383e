"""BayeSeg's objective, in the symbols of Gao et al. (arXiv:2303.01710). See docs/reference/networks.md."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from freqseg.errors import FreqsegError

# Shape and rates of the gamma priors on the precisions, and both parameters of the beta prior.
_GAMMA = 2.0
_PHI_RHO, _PHI_UPSILON, _PHI_OMEGA = 1e-6, 1e-8, 1e-4
_BETA_PRIOR = 2.0

# The released code multiplies this term by the batch size through a broadcasting bug. The LRFS paper
# trained with batches of 16, so that is the weight here, at any batch size.
_SHAPE_VARIANCE_WEIGHT = 16.0


class Gaussian(NamedTuple):
    """An independent normal distribution at every pixel."""

    mean: Tensor
    log_variance: Tensor

    @classmethod
    def from_channels(cls, output: Tensor) -> Gaussian:
        """Means from the first half of the channels and log-variances from the second, in float32."""
        mean, log_variance = output.float().chunk(2, dim=1)
        return cls(mean, log_variance.clamp(-20, 0))

    def sample(self) -> Tensor:
        # Not randn_like: its values depend on the memory layout, and LRFS must be able to repeat the draw.
        return self.mean + (self.log_variance / 2).exp() * torch.randn(
            self.mean.shape, device=self.mean.device
        )


def compute_variational_loss(
    error: Tensor, shape: Gaussian, appearance: Gaussian, label: Gaussian, q: Tensor
) -> Tensor:
    """Sum the seven terms, and divide by the summed precision of `error`: image − shape − appearance.

    `q` holds class probabilities. They sum to 1, so they drop out of the published shape terms.
    """
    shape_roughness, label_roughness = _apply_laplacian(shape.mean) ** 2, _apply_laplacian(q) ** 2
    shape_energy = shape_roughness + 2 * shape.log_variance.exp()
    label_energy = label_roughness + 2 * label.log_variance.exp()
    with torch.no_grad():
        rho = (2 * _GAMMA + 1) / (error**2 + 2 * _PHI_RHO)
        upsilon = (2 * _GAMMA + q.shape[1]) / (shape_energy + 2 * _PHI_UPSILON)
        omega = (2 * _GAMMA + 1) / (q.mean((2, 3), keepdim=True) * label_energy + 2 * _PHI_OMEGA)
        alpha = _BETA_PRIOR + q.shape[2] * q.shape[3] / 2
        beta = _BETA_PRIOR + (omega * label_energy).sum((2, 3), keepdim=True) / 2
        c = torch.digamma(alpha + beta) - torch.digamma(beta)
    terms = (
        rho * error**2,
        appearance.mean**2 + appearance.log_variance.exp() - appearance.log_variance,
        upsilon * shape_roughness,
        _SHAPE_VARIANCE_WEIGHT * (2 * upsilon * shape.log_variance.exp() - shape.log_variance),
        c * (omega * label_energy - label.log_variance),
    )
    return torch.stack([term.sum() for term in terms]).sum() / rho.sum()


def _apply_laplacian(values: Tensor) -> Tensor:
    """Subtract the mean of each pixel's four neighbours, by slicing: autocast would round a convolution."""
    padded = F.pad(values, (1, 1, 1, 1))
    return (
        values
        - (padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:])
        / 4
    )


def compute_balanced_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy with each class weighted by 1 minus its fraction of the batch.

    `target` holds indices, of which any out of range (such as 255) is ignored, or class probabilities.
    """
    batch_size, class_count, *shape = logits.shape
    if target.shape in ((batch_size, *shape), (batch_size, 1, *shape)):
        target = (
            target.reshape(batch_size, 1, *shape)
            == torch.arange(class_count, device=target.device)[:, None, None]
        )
    if target.shape != logits.shape:
        raise FreqsegError(
            f"The target has shape {tuple(target.shape)}. Give class indices of shape {(batch_size, *shape)} "
            f"or probabilities of shape {tuple(logits.shape)}, for the batch of the latest forward pass."
        )
    pixel_counts = target.float().sum((0, 2, 3), keepdim=True)
    # The clamps give a single-class batch its unweighted cross-entropy, and a fully ignored batch 0.
    weights = (1 - pixel_counts / pixel_counts.sum().clamp_min(1)).clamp_min(1e-6)
    return -(weights * target * logits.log_softmax(1)).sum() / (weights * pixel_counts).sum().clamp_min(1e-12)
