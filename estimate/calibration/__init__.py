"""From the memory model and measurements to a prediction and its bound."""
