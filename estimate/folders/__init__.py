"""Turn the folders that `measure`, `fit` and `run` wrote into observations."""
