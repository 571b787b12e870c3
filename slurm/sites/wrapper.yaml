# The trainer behind any command that takes a program and its arguments. The trainer must stay a
# descendant of that command: one that hands it to a daemon, as docker and srun do, will not work.
partition: gpu
gpu_request: gpus-per-node

wrapper: [conda, run, --no-capture-output, --name, verl]
python: python
