"""Time a training step of the paper's ResUNet (batch 16, 192², Dice, Adam) with and without LRFS.

python benchmarks/lrfs_speed.py [--device cuda] [--bfloat16] [--rounds 15]
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from timing import time_interleaved
from torch import Tensor, nn

from freqseg import LRFS, DiceLoss
from freqseg.networks.resunet import ResUNet


def run_full_passes(model: nn.Module, images: Tensor) -> Tensor:
    """Do the minimum work of a direct LRFS: two complex filters and two full passes, with no graph."""
    u, v = (2 * torch.fft.fftfreq(n, device=images.device) for n in images.shape[2:])
    k = ((u[:, None] ** 2 + v**2) / 2).sqrt()
    with torch.no_grad():
        for cutoff in (0.3, 0.7):
            model(torch.fft.ifft2(torch.fft.fft2(images) * (k < cutoff)).real)
    return images.new_zeros(())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="with autocast and channels-last")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.manual_seed(0)
    layout = torch.channels_last if options.bfloat16 else torch.contiguous_format
    images = torch.randn(16, 1, 192, 192, device=options.device).to(memory_format=layout)
    target = torch.randint(2, (16, 192, 192), device=options.device)
    dice = DiceLoss()

    def build_step(
        build_penalty: Callable[[nn.Module], Callable[[Tensor], Tensor | float]],
    ) -> Callable[[], None]:
        model = ResUNet(2, 1, 2)
        model.to(options.device, memory_format=layout)
        optimizer, penalty = torch.optim.Adam(model.parameters()), build_penalty(model)

        def run_step() -> None:
            optimizer.zero_grad()
            with torch.autocast(images.device.type, torch.bfloat16, enabled=options.bfloat16):
                loss = dice(model(images), target) + penalty(images)
            loss.backward()
            optimizer.step()

        return run_step

    steps = {
        "no LRFS": build_step(lambda model: lambda images: 0.0),
        "two full passes": build_step(lambda model: partial(run_full_passes, model)),
        "stopped": build_step(partial(LRFS, layer=ResUNet.tap, gradient="stopped")),
        "both": build_step(partial(LRFS, layer=ResUNet.tap)),
        "both, samples=4": build_step(partial(LRFS, layer=ResUNet.tap, samples=4)),
    }
    if options.bfloat16:
        steps["stopped, precise=False"] = build_step(
            partial(LRFS, layer=ResUNet.tap, gradient="stopped", precise=False)
        )
    seconds = time_interleaved(steps, options.rounds)
    ms = {name: 1e3 * statistics.median(times) for name, times in seconds.items()}
    print("| step | ms | quartiles | against no LRFS | extra cost, against two full passes |")
    print("|---|---|---|---|---|")
    for name, times in seconds.items():
        low, _, high = (1e3 * q for q in statistics.quantiles(times))
        extra = (ms[name] - ms["no LRFS"]) / (ms["two full passes"] - ms["no LRFS"])
        ratio = ms[name] / ms["no LRFS"]
        print(f"| {name} | {ms[name]:.0f} | {low:.0f}–{high:.0f} | {ratio:.2f}× | {extra:.2f} |")


if __name__ == "__main__":
    main()
