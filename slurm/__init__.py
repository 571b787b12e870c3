"""The site file, the array script, submitit settings, sacct and squeue."""
