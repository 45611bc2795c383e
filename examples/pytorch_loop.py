"""Intensity flattening, spectral augmentation, the Fourier loss and LRFS in a plain PyTorch loop."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

import freqseg


def generate_blobs(batch_size: int) -> tuple[Tensor, Tensor]:
    """Return noisy images, (B, 1, H, W), and integer labels, (B, H, W)."""
    labels = freqseg.low_pass(torch.randn(batch_size, 1, 32, 32), cutoff=0.1) > 0
    return labels + 0.7 * torch.randn(labels.shape), labels[:, 0].long()


def build_network() -> nn.Module:
    encoder = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))
    return nn.Sequential(OrderedDict(encoder=encoder, act=nn.ReLU(), head=nn.Conv2d(8, 2, 1)))


def compute_dice(scores: Tensor, labels: Tensor) -> float:
    predicted = scores.argmax(1)
    return float(2 * (predicted * labels).sum() / (predicted.sum() + labels.sum()))


def main() -> None:
    torch.manual_seed(0)
    model = build_network()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    loss = freqseg.FourierLoss(band="low", divisor=4)
    augment = freqseg.SpectralAugment()
    lrfs = freqseg.LRFS(model, layer="encoder")

    for step in range(60):
        images, labels = generate_blobs(4)
        images = augment(freqseg.flatten_intensity(images, sigma=16))
        total = loss(model(images), labels)
        if step >= 6:  # As in the paper, LRFS starts after a tenth of the training.
            total = total + lrfs(images)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()

    images, labels = generate_blobs(8)
    dice = compute_dice(loss.decode_logits(model(freqseg.flatten_intensity(images, sigma=16))), labels)
    print(f"κ_mid {lrfs.kappa_mid:.2f}, κ_high {lrfs.kappa_high:.2f}, Dice {dice:.2f}")


if __name__ == "__main__":
    main()
