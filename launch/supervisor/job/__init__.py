"""The programs of a job under `measure`: which are trainers, how they ended, what to wait for."""
