from types import SimpleNamespace

import pytest
import torch

from freqseg import FreqsegError, FreqsegWarning, hardware

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@pytest.mark.parametrize(
    ("max_threshold", "expected"),
    [
        (1 << 40, {M_MMAP_THRESHOLD: 128 << 20, M_TRIM_THRESHOLD: 1 << 30}),
        (32 << 20, {M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 1 << 30}),
        (512 << 10, {}),
    ],
)
def test_trim_threshold_is_set_only_with_an_accepted_mmap_threshold(monkeypatch, max_threshold, expected):
    accepted = {}

    def mallopt(parameter, value):
        if parameter == M_MMAP_THRESHOLD and value > max_threshold:
            return 0
        accepted[parameter] = value
        return 1

    monkeypatch.setattr(hardware.platform, "libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr(hardware.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=mallopt))
    hardware.tune_process()
    assert accepted == expected


@pytest.mark.parametrize(("capability", "build"), [((7, 0), "cu126"), ((12, 0), "cu130")])
def test_gpu_without_kernels_is_detected(monkeypatch, capability, build):
    def raise_kernel_error(*args, **kwargs):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
    with pytest.warns(FreqsegWarning, match=f"Test GPU.*{build}.*CPU"):
        assert hardware.select_device() == torch.device("cpu")
    with pytest.raises(FreqsegError, match=build):
        hardware.select_device("cuda")
