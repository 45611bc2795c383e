"""Stored models, and masks from them."""
