"""Rebuilding a trained network from its run directory."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from freqseg.errors import FreqsegError
from freqseg.inference.card import WEIGHTS_FILE, ModelCard
from freqseg.inference.custom_network import NetworkSource, create_network
from freqseg.io.tensors import read_tensors


class _SkipInitialization(TorchFunctionMode):
    """Initialising a meta tensor imports SymPy, which would slow down every start."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init" and kwargs and "tensor" in kwargs:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def load_network(
    directory: Path, metadata: ModelCard, source: NetworkSource | None
) -> tuple[nn.Module, bool]:
    """Return the network with its stored weights, and whether its training finished."""
    weights, details = read_tensors(directory / WEIGHTS_FILE)
    with torch.random.fork_rng(devices=[]):
        if source is None:
            # Allocates no memory, however large a network the metadata claims.
            with torch.device("meta"), _SkipInitialization():
                network = metadata.network.build()
        else:
            network = create_network(source, metadata.network)
        actual, expected = (
            {name: t.shape for name, t in state.items()} for state in (network.state_dict(), weights)
        )
        if (
            actual != expected
            or np.remainder(metadata.decoding.window, getattr(network, "multiple", 1)).any()
        ):
            remedy = "Copy both from one run." if source is None else "Pass the network that was trained."
            raise FreqsegError(f"The files in {directory} do not fit the network. {remedy}")
        if source is None:
            network = metadata.network.build()
    network.load_state_dict(weights)
    return network.eval(), bool(details.get("finished"))
