"""Time FourierLoss, forward plus backward from logits, against a direct implementation of its equations.

python benchmarks/fourier_loss.py [--device cuda] [--rounds 5] [--monai]

--monai adds MONAI's DiceCELoss, and needs the environment of tests/peers/requirements.txt.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import accumulate

import torch
from timing import time_interleaved
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from freqseg import FourierLoss

SHAPES = [(8, 2, 256, 256), (8, 5, 256, 256), (4, 2, 512, 512), (4, 5, 512, 512)]
SHAPES += [(2, 3, 64, 128, 128), (2, 2, 96, 96, 96)]
DIVISORS = [None, 2, 4, 8, 16]

type Loss = Callable[[Tensor, Tensor], Tensor]


def compute_direct_loss(logits: Tensor, target: Tensor, divisor: int | None) -> Tensor:
    """Compute Eq. 3 and 4 of the paper as printed."""
    dims = tuple(range(2, logits.ndim))
    label = torch.nn.functional.one_hot(target[:, 0], logits.shape[1]).movedim(-1, 1).float()
    error = torch.fft.fftn(label, dim=dims) - torch.fft.fftn(logits.softmax(1), dim=dims)
    if divisor:
        error = error[(..., *(slice(n // divisor) for n in logits.shape[2:]))]
    return (error.abs() ** 2).sum()


def compute_gradient(loss: Loss, logits: Tensor, target: Tensor) -> None:
    torch.autograd.grad(loss(logits, target), logits)


def measure_peak_bytes(call: Callable[[], None], device: str) -> int:
    """Return the peak tensor memory of `call`, excluding its inputs."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--monai", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    print("| logits | band | direct, ms | freqseg, ms | speed-up | corner | against DiceCE | memory |")
    print("|---|---|---|---|---|---|---|---|")
    speed_ups: dict[str, list[float]] = {"symmetric": [], "corner": []}
    for shape in SHAPES:
        logits = torch.randn(shape, device=options.device, requires_grad=True)
        target = torch.randint(shape[1], (shape[0], 1, *shape[2:]), device=options.device)
        for divisor in DIVISORS:
            losses: dict[str, Loss] = {"direct": partial(compute_direct_loss, divisor=divisor)}
            if options.monai:
                losses["monai"] = import_module("monai.losses").DiceCELoss(to_onehot_y=True, softmax=True)
            for window in speed_ups:
                losses[window] = FourierLoss("low", divisor, window=window) if divisor else FourierLoss()
            calls = {name: partial(compute_gradient, loss, logits, target) for name, loss in losses.items()}
            seconds = time_interleaved(calls, options.rounds)
            ms = {name: 1e3 * statistics.median(times) for name, times in seconds.items()}
            for window, ratios in speed_ups.items():
                ratios.append(ms["direct"] / ms[window])
            memory = measure_peak_bytes(calls["symmetric"], options.device) / measure_peak_bytes(
                calls["direct"], options.device
            )
            monai_ratio = f"{ms['monai'] / ms['symmetric']:.1f}×" if options.monai else ""
            print(
                f"| {'×'.join(map(str, shape))} | {f'L = {divisor}' if divisor else 'full'} "
                f"| {ms['direct']:.1f} | {ms['symmetric']:.1f} | {speed_ups['symmetric'][-1]:.1f}× "
                f"| {speed_ups['corner'][-1]:.1f}× | {monai_ratio} | {memory:.2f} |",
                flush=True,
            )
    for window, ratios in speed_ups.items():
        print(
            f"{window}: geometric mean {statistics.geometric_mean(ratios):.1f}×, minimum {min(ratios):.1f}×"
        )


if __name__ == "__main__":
    main()
