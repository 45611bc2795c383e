"""Data-parallel training under torchrun."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Self

import torch
from torch import distributed, nn

from freqseg.hardware import select_device

PROCESS_GROUP_TIMEOUT = timedelta(hours=3)  # Other ranks block at a barrier while rank 0 prepares the data.


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank. With `world_size` 1, every collective operation is a no-op."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        if not (distributed.is_available() and distributed.is_torchelastic_launched()):
            return cls()
        variables = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return cls(*(int(os.environ[name]) for name in variables))

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def is_single_host(self) -> bool:
        return self.local_world_size == self.world_size

    def reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over all ranks. The tensor is on the CPU, so no GPU synchronises."""
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.item()

    def barrier(self) -> None:
        self.reduce_max(0)

    def wrap_network(self, network: nn.Module, *, find_unused_parameters: bool) -> nn.Module:
        """Return `network` with its gradients averaged over all ranks."""
        if self.world_size == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, find_unused_parameters=find_unused_parameters)


@contextmanager
def init_process_group(
    context: DistributedContext, device_name: str | torch.device | None
) -> Iterator[torch.device]:
    """Connect to the other ranks, and yield this rank's device. On CUDA, its index is the local rank."""
    if context.world_size == 1:
        yield select_device(device_name)
        return
    if str(device_name or "auto").startswith(("auto", "cuda") if torch.cuda.is_available() else "cuda"):
        device_name = f"cuda:{context.local_rank}"
    device = select_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # If DistributedDataParallel imports this later, the module keeps a reference to the process group, whose
    # threads then run during interpreter shutdown and can abort it.
    import_module("torch.distributed.nn")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield device
    finally:
        gc.collect()  # A model that outlives the process group can deadlock in its destructor.
        distributed.destroy_process_group()
