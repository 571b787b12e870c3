"""One run's evidence, and the outcome that follows from it."""
