"""Which commands of a script a trial runs. It needs only Python 3.9, as a container may have."""
