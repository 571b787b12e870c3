"""Predictions of peak memory: the memory model, its calibration, and its benchmark."""
