"""Write protocols: for `init`, `suggest`, `fit` and `follow-up`."""
