"""Detects the execution modes in which caches, `out=` arguments and custom backward passes are unusable."""

import torch


def is_traced() -> bool:
    """Whether the caller runs under `torch.compile` or a `torch.func` transform."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
