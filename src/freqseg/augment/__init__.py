"""Random changes to whole batches, on the training device."""
