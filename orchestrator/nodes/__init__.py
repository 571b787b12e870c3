"""Do a run on its nodes. The head starts a task on each other node with srun."""
