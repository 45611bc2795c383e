"""Medical image segmentation that holds up at other hospitals."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from freqseg.api import plan_training as plan_training
    from freqseg.api import predict as predict
    from freqseg.api import train as train
    from freqseg.augment.spectral import SpectralAugment as SpectralAugment
    from freqseg.errors import FreqsegError as FreqsegError
    from freqseg.errors import FreqsegWarning as FreqsegWarning
    from freqseg.inference.collection import collect as collect
    from freqseg.inference.export import export as export
    from freqseg.inference.model import load as load
    from freqseg.io import read_image as read_image
    from freqseg.losses import BoundaryLoss as BoundaryLoss
    from freqseg.losses import CrossEntropyLoss as CrossEntropyLoss
    from freqseg.losses import DiceLoss as DiceLoss
    from freqseg.losses import FourierLoss as FourierLoss
    from freqseg.losses import fourier_loss as fourier_loss
    from freqseg.metrics import evaluate as evaluate
    from freqseg.metrics import score as score
    from freqseg.regularizers import LRFS as LRFS
    from freqseg.reports.data_page import inspect as inspect
    from freqseg.reports.directories import report as report
    from freqseg.spectral import Band as Band
    from freqseg.spectral import band_filter as band_filter
    from freqseg.spectral import band_pass as band_pass
    from freqseg.spectral import high_pass as high_pass
    from freqseg.spectral import low_pass as low_pass
    from freqseg.spectral import radial_spectrum as radial_spectrum
    from freqseg.spectral.flattening import flatten_intensity as flatten_intensity
    from freqseg.studies.comparison import compare_masks as compare_masks
    from freqseg.studies.study import open_study as open_study

# Names are imported on first use, so that `freqseg --help` imports no torch and the losses only torch.
_MODULE_BY_NAME = {
    "export": "inference.export",
    "load": "inference.model",
    "predict": "api",
    "collect": "inference.collection",
    "compare_masks": "studies.comparison",
    "train": "api",
    "plan_training": "api",
    "inspect": "reports.data_page",
    "report": "reports.directories",
    "open_study": "studies.study",
    "FreqsegError": "errors",
    "FreqsegWarning": "errors",
    "read_image": "io",
    "score": "metrics",
    "BoundaryLoss": "losses",
    "CrossEntropyLoss": "losses",
    "DiceLoss": "losses",
    "FourierLoss": "losses",
    "fourier_loss": "losses",
    "LRFS": "regularizers",
    "Band": "spectral",
    "band_filter": "spectral",
    "band_pass": "spectral",
    "high_pass": "spectral",
    "low_pass": "spectral",
    "radial_spectrum": "spectral",
    "flatten_intensity": "spectral.flattening",
    "SpectralAugment": "augment.spectral",
    "evaluate": "metrics",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'freqseg' has no attribute {name!r}")
    return getattr(import_module(f"freqseg.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
