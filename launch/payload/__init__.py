"""Scripts that run where the trainer runs. They import nothing from rlvram."""
