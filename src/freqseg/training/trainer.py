"""One training step, and the state that later steps depend on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from freqseg.errors import FreqsegError
from freqseg.hardware import create_autocast_context
from freqseg.training.batches import Batch
from freqseg.training.distributed import DistributedContext
from freqseg.training.objective import Objective


@dataclass(frozen=True)
class StepResult:
    """The values stay on the device, since reading one would synchronise the host with it."""

    values: dict[str, Tensor]
    case_names: list[str]


class Trainer:
    def __init__(
        self,
        network: nn.Module,
        batches: Callable[[np.random.Generator], Batch],
        objective: Objective,
        optimizers: Sequence[Optimizer],
        schedule: Callable[[float], float],
        *,
        seed: int,
        clip_norm: float,
        context: DistributedContext,
        find_unused_parameters: bool = False,
        initial_fraction: float = 0.0,
    ) -> None:
        """`initial_fraction` is the weight of the network's present state in the result of `finish`."""
        self.network, self.batches, self.objective = network, batches, objective
        self.optimizers, self.schedule = optimizers, schedule
        self.seed, self.clip_norm, self.context = seed, clip_norm, context
        self.forward = context.wrap_network(network, find_unused_parameters=find_unused_parameters)
        self.initial_fraction = initial_fraction
        self.initial_state = deepcopy(network.state_dict()) if initial_fraction else {}

    def run_step(self, step: int, fraction_done: float) -> StepResult:
        # All randomness follows from the seed and the step, so a resumed run needs no generator's state.
        rng = np.random.default_rng([self.seed, step, self.context.rank])
        torch.manual_seed(rng.integers(2**63))
        batch = self.batches(rng)
        with create_autocast_context(batch.images.device):
            output = self.forward(batch.images)
        terms, metrics = self.objective(output, batch, step, fraction_done)
        total = torch.stack(list(terms.values())).sum()
        total.backward()
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.clip_norm)
        factor = self.schedule(fraction_done)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = factor * group.setdefault("initial_lr", group["lr"])
            optimizer.step()
            optimizer.zero_grad()
        values = {"loss": total, **terms, **metrics}
        return StepResult({name: value.detach() for name, value in values.items()}, batch.case_names)

    def finish(self) -> None:
        """Average the weights with the initial ones, which limits what a fine-tuned model forgets.

        From Wortsman et al., "Robust fine-tuning of zero-shot models", CVPR 2022.
        """
        state = self.network.state_dict()
        for name, initial in self.initial_state.items():
            if initial.is_floating_point():
                state[name].lerp_(initial, self.initial_fraction)

    def get_state(self) -> dict[str, Tensor]:
        """Return the network's and the optimisers' `state_dict`s as one flat dict."""
        tensors = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{optimizer_index}/{index}/{name}": state[name] for name in state}
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        try:
            self.network.load_state_dict(_select_by_prefix("network/", tensors))
        except RuntimeError as error:
            raise FreqsegError(
                "The checkpoint does not fit the network. Resume with the network that began the run."
            ) from error
        for optimizer_index, optimizer in enumerate(self.optimizers):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, tensor in _select_by_prefix(f"optimizer{optimizer_index}/", tensors).items():
                index, name = key.split("/")
                parameter = parameters[int(index)]
                # A fused step needs a parameter and its state in the same memory layout.
                is_per_element = tensor.shape == parameter.shape
                state[int(index)][name] = (
                    torch.empty_like(parameter).copy_(tensor) if is_per_element else tensor
                )
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
