"""Finding pretrained weights: in a local file or directory, in Hugging Face's cache, or on its hub."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import nn

from freqseg.errors import FreqsegError
from freqseg.networks.pretrained_unet import build_encoder

WEIGHTS_FILE = "model.safetensors"
HUB_TIMEOUT_SECONDS = 5


class WeightsUnavailableError(FreqsegError):
    """The weights are not cached, and the hub does not deliver them."""


def find_encoder_weights(name: str, location: str | None = None) -> Path:
    """Return the safetensors file of timm's model `name`: at `location`, or else cached or downloaded."""
    if location is None:
        return _download_weights(name)
    path = Path(location).expanduser()
    candidates = [path / f"{name}.safetensors", path / name / WEIGHTS_FILE, path / WEIGHTS_FILE, path]
    for candidate in candidates:
        if candidate.suffix == ".safetensors" and candidate.is_file():
            return candidate
    raise FreqsegError(
        f"network.weights = {location!r} is not a .safetensors file, nor a directory with {WEIGHTS_FILE} or "
        f"{name}.safetensors. Pickled weights (.pth, .bin) are never read."
    )


def _download_weights(name: str) -> Path:
    import huggingface_hub as hub

    repository = f"timm/{name}"
    if isinstance(cached_path := hub.try_to_load_from_cache(repository, WEIGHTS_FILE), str):
        return Path(cached_path)
    is_reachable = threading.Event()

    def probe_hub() -> None:
        with suppress(Exception):  # Each transport and proxy has its own error types.
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, WEIGHTS_FILE), timeout=HUB_TIMEOUT_SECONDS)
            is_reachable.set()

    # A request's timeout does not cover name resolution, and a download retries for minutes.
    probe = threading.Thread(target=probe_hub, daemon=True)
    probe.start()
    probe.join(HUB_TIMEOUT_SECONDS)
    if is_reachable.is_set():
        with suppress(OSError, hub.errors.HTTPError):
            return Path(hub.hf_hub_download(repository, WEIGHTS_FILE))
    raise WeightsUnavailableError(
        f"The pretrained weights {name} are not cached, and could not be downloaded. Copy "
        f"https://huggingface.co/{repository}/resolve/main/{WEIGHTS_FILE} to this machine, and add "
        "--set network.weights=PATH."
    )


def load_encoder_weights(encoder: nn.Module, name: str, in_channels: int, path: Path) -> None:
    """Copy the weights in `path` into `encoder`. timm adapts the first convolution to `in_channels`."""
    import timm
    from safetensors import SafetensorError

    options = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path)}}
    try:
        # A feature extractor ignores keys that do not match, so the classifier verifies the file.
        timm.create_model(name, **options)  # type: ignore[arg-type]
    except (RuntimeError, SafetensorError) as error:
        raise FreqsegError(f"{path} is damaged, or does not hold the weights of {name}.") from error
    with _silence_timm():
        encoder.load_state_dict(build_encoder(name, in_channels, **options).state_dict())


@contextmanager
def _silence_timm() -> Iterator[None]:
    """timm warns that a feature extractor has no use for the classifier's weights."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
