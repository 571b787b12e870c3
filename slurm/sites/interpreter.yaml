# One cluster's settings. They stay outside the protocol and its hash, and every key is optional.
# Paths may use ~ and $VARIABLES; relative ones start at this file. `rlvram doctor` checks it all.

# cluster: my-cluster     # where sbatch needs --clusters
# partition: gpu
# account: my-project
# qos: normal
# constraint: a100

# How this cluster asks for GPUs: gpus, gpus-per-node, gres or none.
gpu_request: gpus
# gpu_type: a100          # with gres, this gives --gres=gpu:a100:4

# memory_request: mem     # or mem-per-cpu, or none where --mem is refused
# max_submitted_jobs: 4   # where Slurm limits the jobs in the queue; each array task counts

# sbatch_options:         # by long name; true for one that takes no value
#   exclusive: true

# Shell lines that run first in each allocation.
# setup:
#   - module load CUDA/12.8

# The Python that has verl. By default it is the one that runs rlvram.
# python: ~/envs/verl/bin/python

# Or a container, which needs no rlvram inside:
# container:
#   image: ~/images/verl.sif

# All three must be on a file system that the compute nodes share.
# data_root: ~/rlvram-data
# model_cache: ~/.cache/huggingface/hub
# campaign_root: ~/rlvram-campaigns
