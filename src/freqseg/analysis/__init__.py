"""The measurements behind the pages: spectra, sensitivity and stress tests. No module here plots."""
