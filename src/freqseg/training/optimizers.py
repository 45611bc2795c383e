"""The optimisers of a network, and their learning rate schedule."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import cos, pi

import torch
from torch import Tensor, nn, optim

from freqseg.hardware import get_compute_dtype

NEWTON_SCHULZ_STEP_COUNT = 4


class Muon(optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised by Newton-Schulz steps (Jordan et al., 2024).

    `torch.optim.Muon` accepts only matrices, not convolution kernels, and uses bfloat16 on any hardware.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, momentum: float = 0.9, weight_decay: float = 0.1
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                momentum = state["momentum"].lerp_(gradient, 1 - group["momentum"])
                update = gradient.lerp(momentum, group["momentum"]).movedim(1, -1)
                direction = _orthogonalise(update.flatten(1)).view(update.shape).movedim(-1, 1)
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).add_(direction, alpha=-group["lr"])


def _orthogonalise(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T).T.contiguous()
    matrix = (matrix / (matrix.norm() + 1e-12)).to(get_compute_dtype(matrix.device))
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix


def build_optimizers(
    network: nn.Module,
    name: str,
    *,
    learning_rate: float,
    weight_decay: float,
    muon_rate: float,
    momentum: float,
    encoder: nn.Module | None = None,
    encoder_rate: float = 1e-3,
) -> list[optim.Optimizer]:
    """`name` is "sgd", "adam", "adamw", or "muon": Muon for the hidden convolutions and AdamW for the rest.

    A pretrained `encoder` within `network` has its own AdamW, at `encoder_rate`.
    Checkpoints identify a state by its optimiser's index and its parameter's index, so both orders are fixed.
    """
    pretrained = dict.fromkeys(encoder.parameters() if encoder else ())
    parameters = [p for p in network.parameters() if p.requires_grad and p not in pretrained]
    optimizers: list[optim.Optimizer] = []
    if pretrained:
        optimizers.append(
            optim.AdamW(list(pretrained), encoder_rate, (0.9, 0.99), weight_decay=0.05, fused=True)
        )
    if name == "sgd":
        return [
            *optimizers,
            optim.SGD(parameters, learning_rate, momentum, weight_decay=weight_decay, nesterov=momentum > 0),
        ]
    kernels = [parameter for parameter in parameters if parameter.ndim > 2][1:-1] if name == "muon" else []
    kernel_set = set(kernels)
    adam = optim.Adam(
        [parameter for parameter in parameters if parameter not in kernel_set],
        learning_rate,
        betas=(0.9, 0.99 if name == "muon" else 0.999),
        weight_decay=weight_decay,
        decoupled_weight_decay=name != "adam",
        fused=True,
    )
    return [*optimizers, adam, Muon(kernels, muon_rate)] if kernels else [*optimizers, adam]


@dataclass(frozen=True)
class Schedule:
    """Maps the completed fraction of training to a factor on the learning rates.

    torch's schedulers count steps, whose total is unknown with a budget in minutes.
    """

    shape: str
    warmup: float

    def __call__(self, fraction_done: float) -> float:
        remaining_fraction = 1 - fraction_done
        decay = {
            "trapezoid": min(1, remaining_fraction / 0.7),
            "polynomial": remaining_fraction**0.9,
            "cosine": (1 + cos(pi * fraction_done)) / 2,
            "constant": 1,
        }[self.shape]
        return decay * min(1, 0.05 + fraction_done / self.warmup) if self.warmup else decay
