"""Frequency grids, bands, filters and spectra: shared by the losses, LRFS and the plots."""

from freqseg.spectral.bands import Band
from freqseg.spectral.filters import apply_gain, band_filter, band_pass, high_pass, low_pass
from freqseg.spectral.grids import frequency_axes, radial_frequency
from freqseg.spectral.spectra import RadialSpectrum, radial_spectrum

__all__ = [
    "Band",
    "RadialSpectrum",
    "apply_gain",
    "band_filter",
    "band_pass",
    "frequency_axes",
    "high_pass",
    "low_pass",
    "radial_frequency",
    "radial_spectrum",
]
