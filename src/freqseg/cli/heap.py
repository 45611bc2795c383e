"""Keeping the garbage collector away from the objects that imports create."""

import gc
import sys

# Their nanobind extensions report every object that is uncollected at exit as a leak, on stderr.
NANOBIND_MODULES = ("triton", "onnx")


def freeze_heap() -> None:
    """Exclude all existing objects from collection, which saves about a second when the interpreter exits.

    Once one of `NANOBIND_MODULES` is loaded, as Triton is by `torch.optim`, this reverts any earlier call.
    """
    if sys.modules.keys().isdisjoint(NANOBIND_MODULES):
        gc.freeze()
    else:
        gc.unfreeze()
