trainer: {command: [/tmp/rlvram/bin/python, sizes.py]}
design: single
allocation_nodes: 2
allocation_gpus: 2
evaluation_seeds: [1]
configurations:
  - {configuration_id: s2, size: 2, total_training_steps: 2}
  - {configuration_id: s3, size: 3, total_training_steps: 2}
accelerator: NVIDIA A100-SXM4-40GB
device_capacity_mib: 40960
memory_margin_limit_mib: 38912
max_trace_gap_ms: 5000
resource_cap:
  wall_minutes_per_allocation: 10
  payload_timeout_seconds: 120
  maximum_reserved_gpu_hours: 1
