"""Penalties on a network's features. They need nothing but torch."""

from freqseg.regularizers.lrfs import LRFS

__all__ = ["LRFS"]
