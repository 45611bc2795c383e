"""The digests by which `predict` recognises a model, a scan and a mask."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from freqseg import io
from freqseg.io.formats import get_extension
from freqseg.io.names import get_stem

if TYPE_CHECKING:
    from freqseg.inference.model import Model

MODEL_HASH_LENGTH = 16  # hexadecimal digits
_DETACHED_HEADER_EXTENSIONS = (".hdr", ".hdr.gz", ".mhd", ".nhdr")
_DETACHED_DATA_EXTENSIONS = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")


def compute_digest(*values: object) -> str:
    """Return the SHA-256 of values whose `repr` is complete and reproducible."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_model_hash(model: Model) -> str:
    """Identify a model by its weights and metadata, whatever its directory, device and order of members."""
    import torch

    member_digests = []
    for member in (model, *model.other_members):
        # Without defaults, a field that a later version adds leaves the hash unchanged.
        digest = hashlib.sha256(ascii(member.metadata.model_dump(exclude_defaults=True)).encode())
        for name, tensor in sorted(member.network.state_dict().items()):
            if isinstance(tensor, torch.Tensor):
                digest.update(name.encode())
                digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        member_digests.append(digest.hexdigest())
    return compute_digest(*sorted(member_digests))[:MODEL_HASH_LENGTH]


def compute_scan_digest(frames: Sequence[io.Image]) -> str:
    """Identify a scan by its voxels and grid, so that the digest is independent of its path and patient."""
    digest = hashlib.sha256()
    for frame in frames:
        digest.update(repr((frame.array.shape, (frame.affine.round(3) + 0.0).tolist())).encode())
        digest.update(frame.array.ravel("K").data)
    return digest.hexdigest()


def compute_mask_digest(frames: Sequence[np.ndarray]) -> str:
    """Identify a mask by its values, whatever its dtype and memory layout."""
    digest = hashlib.sha256()
    for frame in frames:
        dtype = io.select_smallest_dtype((int(frame.min()), int(frame.max())))
        digest.update(np.ascontiguousarray(frame.T, dtype).data)
    return digest.hexdigest()


def compute_stat_digest(paths: Sequence[Path]) -> str:
    """Return a digest of file metadata. The inode and ctime reveal a replacement that preserves the mtime."""
    return compute_digest(
        [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)]
    )


def compute_scan_stat_digest(scan: io.Scan) -> str | None:
    """Identify an unchanged scan without opening it. None if its files cannot all be listed."""
    paths = []
    try:
        for path in scan.paths:
            paths += sorted(path.iterdir()) if path.is_dir() else [path]
            if get_extension(path) in _DETACHED_HEADER_EXTENSIONS:
                candidates = (path.with_name(get_stem(path) + suffix) for suffix in _DETACHED_DATA_EXTENSIONS)
                if not (data_paths := list(filter(Path.is_file, candidates))):
                    return None
                paths += data_paths
        return compute_digest(scan.output_name, scan.channels, compute_stat_digest(paths))
    except OSError:
        return None
