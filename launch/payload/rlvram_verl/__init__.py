"""The code that runs in verl's environment: the hook's patches, and checks before a run."""
