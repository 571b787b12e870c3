"""Model metadata, the memory model, reference methods and measured tables."""
