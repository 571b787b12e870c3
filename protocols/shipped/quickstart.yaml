# A whole campaign for a machine with no GPU: nine real GRPO + LoRA steps on a small model.
group: quickstart
rationale: >-
  Which micro batch fits in 3,400 MiB? The trainer's own resident memory stands in for a GPU's,
  and a run that passes the capacity is ended, as a GPU would end it.
scope: >-
  These are measurements of host memory. They show how rlvram works, and say nothing of any GPU.

model: HuggingFaceTB/SmolLM2-135M-Instruct
model_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
trainer: trl
design: single
evaluation_seeds: [1, 2, 3]

# The micro batch sets the peak. Each step is as small as its micro batch allows, to save time.
configurations:
  - &common
    configuration_id: mb1
    actor_micro_batch: 1
    train_batch_size: 1
    rollout_n: 4
    workload_id: generated
    max_prompt_length: 160
    max_response_length: 4
    lora_rank: 8
  - {<<: *common, configuration_id: mb4, actor_micro_batch: 4}
  - {<<: *common, configuration_id: mb8, actor_micro_batch: 8, rollout_n: 8}

device: host
device_capacity_mib: 3400
# Far below the usual 95%, so that the middle micro batch lands between the two on any machine.
memory_margin_limit_mib: 2200
max_trace_gap_ms: 3000  # a laptop has other things to do

resource_cap:
  payload_timeout_seconds: 600
  wall_minutes_per_allocation: 12
  maximum_reserved_gpu_hours: 1.8
