"""Segmentation networks. `protocol` defines their interface, and `spec.ARCHITECTURES` lists them."""
