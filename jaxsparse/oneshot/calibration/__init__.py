"""Calibration: the statistics of each layer's inputs, from a few passes over the batches."""
