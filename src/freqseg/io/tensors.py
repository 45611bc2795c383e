"""Safetensors files with a checksum. This is the only module of `io` that needs torch."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from freqseg.errors import FreqsegError
from freqseg.io.files import write_atomically


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write tensors, and JSON-serialisable metadata."""
    cpu_tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    # A single key: safetensors writes several in random order, and identical runs must give identical files.
    header = {"freqseg": json.dumps({**metadata, "crc32": _compute_checksum(cpu_tensors)})}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(cpu_tensors, header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = json.loads(file.metadata()["freqseg"])
        is_intact = metadata.pop("crc32") == _compute_checksum(tensors)
    except OSError, safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError:
        is_intact = False
    if not is_intact:
        raise FreqsegError(f"{path} is missing or damaged. Copy it again from where it was trained.")
    return tensors, metadata


def _compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
