"""Draw the figures of the Fourier loss's bands and of LRFS's filters, from generated images.

python docs/figures/draw_spectral.py
"""

from pathlib import Path

import torch
from matplotlib import pyplot
from PIL import Image
from torch import Tensor

from freqseg import Band, band_filter, low_pass
from freqseg.spectral import apply_gain, radial_frequency

SIZE = 96
BANDS = {
    "full": Band(),
    "low, L = 4": Band("low", 4),
    "high, H = 2": Band("high", 2),
    "corner low, L = 4": Band("low", 4, "corner"),
    "corner high, H = 4": Band("high", 4, "corner"),
    "shifted high, H = 4": Band("high", 4, "shifted"),
    "low, L = (2, 8)": Band("low", (2, 8)),
    "radial low, L = 4": Band("low", 4, "radial"),
    "radial high, H = 2": Band("high", 2, "radial"),
    "pass, L = 2 less 8": Band("pass", 2, inner_divisor=8),
    "radial low, roll-off 0.8": Band("low", 4, "radial", roll_off=0.8),
    "weighted": Band(frequency_weights=[[0, 0], [0.5, 1]]),
}


def expand_spectrum(gain: Tensor) -> Tensor:
    """Expand a gain in rfftn layout to the full spectrum, with zero frequency at the centre."""
    return torch.fft.fftshift(torch.fft.fft2(torch.fft.irfft2(gain.double(), s=(SIZE, SIZE))).real)


def save_figure(name: str, rows: list[list[tuple[str, Tensor]]]) -> None:
    figure, axes = pyplot.subplots(len(rows), len(rows[0]), layout="constrained", squeeze=False)
    figure.set_size_inches(1.5 * len(rows[0]), 1.6 * len(rows))
    for panel, (title, image) in zip(axes.flat, (cell for row in rows for cell in row), strict=True):
        image = image.squeeze()
        panel.imshow(
            image,
            cmap="gray",
            vmin=min(0, image.min()),
            vmax=1 if title in BANDS else None,
            interpolation="nearest",
        )
        panel.set_title(title, fontsize=8)
        panel.set(xticks=[], yticks=[])
    path = Path(__file__).with_name(name)
    figure.savefig(path, dpi=90)
    Image.open(path).convert("L").save(path, optimize=True)


def main() -> None:
    torch.manual_seed(3)
    shapes = apply_gain(
        torch.randn(1, 1, SIZE, SIZE), (-((radial_frequency((SIZE, SIZE)) / 0.06) ** 2)).exp()
    )
    label = (shapes > 0.5 * shapes.std()).float()
    weights = [(name, expand_spectrum(band.compute_gain((SIZE, SIZE)))) for name, band in BANDS.items()]
    reconstructions = [("", band_filter(label, band)) for band in BANDS.values()]
    save_figure("fourier-bands.png", [weights[:6], reconstructions[:6], weights[6:], reconstructions[6:]])

    image, k = 0.5 + label + 0.15 * torch.randn_like(label), radial_frequency((SIZE, SIZE))
    rows = [
        [
            (f"kept at ν = {cutoff}", expand_spectrum(k < cutoff)),
            ("x", image),
            ("x_ν", low_pass(image, cutoff)),
            ("x − x_ν", image - low_pass(image, cutoff)),
        ]
        for cutoff in (0.3, 0.7)
    ]
    save_figure("lrfs-bands.png", rows)


if __name__ == "__main__":
    main()
