"""Device selection, precision, memory layout, allocator settings and speed measurement."""

import ctypes
import platform
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch

from freqseg.errors import FreqsegError, FreqsegWarning
from freqseg.parallel import limit_threads_to_cpu_quota

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
MMAP_THRESHOLDS = (128 << 20, 32 << 20)  # glibc up to 2.34 rejects any above 32 MiB
TRIM_THRESHOLD = 1 << 30


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device. The default is CUDA if it is usable, and otherwise the CPU."""
    if name is None or name == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if problem := _diagnose_gpu(torch.device("cuda")):
            warnings.warn(f"{problem} Using the CPU instead.", FreqsegWarning, stacklevel=2)
        return torch.device("cpu" if problem else "cuda")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise FreqsegError(f"Unknown device {str(name)!r}. Use cpu, cuda or cuda:N.")
    if device.type == "cuda":
        if (device.index or 0) >= (gpu_count := torch.cuda.device_count()):
            raise FreqsegError(
                f"Device {name} is not available: torch sees {gpu_count} GPUs. Use --device cpu."
            )
        if problem := _diagnose_gpu(device):
            raise FreqsegError(f"{problem} Or use --device cpu.")
    return device


def _diagnose_gpu(device: torch.device) -> str | None:
    """Run one kernel, and return the cause and remedy if it fails. `is_available()` does not check this."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "no kernel image" not in cause:
            return f"Device {device} cannot be used ({cause}). Check the GPU with nvidia-smi."
        major, minor = torch.cuda.get_device_capability(device)
        # torch.cuda.PYTORCH_RELEASES_CODE_CC: only the CUDA 12.6 build covers capabilities 5.0 to 7.0.
        build = "cu126" if (major, minor) < (7, 5) else "cu130"
        return (
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} (compute "
            f"capability {major}.{minor}). Install a build that supports it: `pip install --force-reinstall "
            f"torch --index-url https://download.pytorch.org/whl/{build}`."
        )
    return None


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 runs in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


def get_compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def create_autocast_context(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def get_channels_last_format(dims: int) -> torch.memory_format:
    return torch.channels_last if dims == 2 else torch.channels_last_3d


@contextmanager
def explain_out_of_memory(on_gpu: str, on_cpu: str) -> Iterator[None]:
    """Convert an out-of-memory error to a `FreqsegError` with the remedy `on_gpu` or `on_cpu`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FreqsegError(f"The GPU ran out of memory. {on_gpu}") from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise FreqsegError(f"There is not enough memory. {on_cpu}") from error


def tune_process() -> None:
    """Limit torch's threads to the CPU quota, and make glibc retain freed blocks.

    By default glibc maps each large tensor anew, which costs one page fault per page.
    """
    limit_threads_to_cpu_quota()
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Setting the trim threshold alone would freeze the mmap threshold at 128 KiB, and halve the speed.
        if any(mallopt(M_MMAP_THRESHOLD, threshold) for threshold in MMAP_THRESHOLDS):
            mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD)


def trim_heap() -> None:
    """Return glibc's free pages to the system.

    glibc does not reuse an aligned block for another of the same size, so a loop that retains a small
    allocation from each iteration grows by one tensor per iteration.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def measure_flops(device: torch.device) -> float:
    """Return the peak floating-point operations per second of a convolution's forward and backward pass."""
    thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(1)  # On a busy CPU, one thread is far faster than several.
        single_thread_flops = _time_convolution(device)
    finally:
        torch.set_num_threads(thread_count)
    return max(single_thread_flops, _time_convolution(device))


def _time_convolution(device: torch.device) -> float:
    batch_size = 64 if device.type == "cuda" else 4
    images = torch.ones(batch_size, 64, 48, 48, device=device, dtype=get_compute_dtype(device))
    images = images.contiguous(memory_format=torch.channels_last).requires_grad_()
    weight = images.new_ones(64, 64, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    durations = []
    for _ in range(12):
        start = time.perf_counter()
        output = torch.nn.functional.conv2d(images, weight, padding=1)
        gradient, _ = torch.autograd.grad(output, (images, weight), output.detach())
        gradient[0, 0, 0, 0].item()  # synchronises with a GPU
        durations.append(time.perf_counter() - start)
    return 3 * 2 * images.numel() * 64 * 9 / min(durations)
