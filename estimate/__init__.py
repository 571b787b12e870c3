"""Predictions of peak memory: the memory model, its fit to measurements, and its benchmark."""
