"""A run on its nodes. srun starts a task on each but the head, which does what the head does."""
