group: kept
model: Qwen/Qwen2.5-3B-Instruct
trainer: {command: [python3, train.py]}
design: single
evaluation_seeds: [1]
configurations:
  - {configuration_id: small, actor_micro_batch: 2, mib: 20000}
  - {configuration_id: large, actor_micro_batch: 16, mib: 39500}
  - {configuration_id: huge, actor_micro_batch: 32, mib: 40400}
accelerator: NVIDIA A100-SXM4-40GB
device_capacity_mib: 40960
memory_margin_limit_mib: 38912
max_trace_gap_ms: 5000
resource_cap:
  wall_minutes_per_allocation: 10
  payload_timeout_seconds: 120
  maximum_reserved_gpu_hours: 1
