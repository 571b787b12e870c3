trainer: {command: [python3, sizes.py]}
design: search
search: {maximize: size, max_runs: 5}
evaluation_seeds: [1, 2]
configurations:
  - {configuration_id: s1, size: 1, total_training_steps: 2}
  - {configuration_id: s2, size: 2, total_training_steps: 2}
  - {configuration_id: s3, size: 3, total_training_steps: 2}
  - {configuration_id: s4, size: 4, total_training_steps: 2}
accelerator: NVIDIA A100-SXM4-40GB
device_capacity_mib: 40960
memory_margin_limit_mib: 38912
max_trace_gap_ms: 5000
resource_cap:
  wall_minutes_per_allocation: 10
  payload_timeout_seconds: 120
  maximum_reserved_gpu_hours: 1
