# verl in an Apptainer or Singularity image, on a cluster that asks for GPUs with --gres.
partition: gpu
account: my-project
gpu_request: gres
gpu_type: a100

setup:
  - module load Apptainer

container:
  image: ~/images/verl.sif
  runtime: apptainer
  binds: []               # the run's folder, the data, the model and the scratch are always bound
python: python3           # inside the image

environment:              # for the trainer; these values are never recorded
  NCCL_DEBUG: WARN

data_root: ~/scratch/rlvram-data
model_cache: ~/scratch/hub
campaign_root: ~/scratch/rlvram-campaigns
