"""The workloads' data files: where they are, and how they are built."""
