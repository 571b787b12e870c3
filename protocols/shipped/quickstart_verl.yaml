# Real verl, Ray, FSDP and vLLM on a machine with no GPU: one GRPO + LoRA step at each of two sizes.
group: quickstart_verl
rationale: >-
  Which micro batch stays within the margin? The memory of all of verl's processes stands in for
  a GPU's, and a run that passes the capacity is ended, as a GPU would end it.
scope: >-
  These are measurements of host memory. They show how rlvram runs verl, and say nothing of any GPU.

model: HuggingFaceTB/SmolLM2-135M-Instruct
model_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
trainer: verl
design: single
evaluation_seeds: [1]

workloads:
  sums: {train: sums.parquet}  # 64 sums of two numbers, scored as verl scores GSM8K

configurations:
  - &common
    configuration_id: mb1
    actor_micro_batch: 1
    workload_id: sums
    train_batch_size: 4
    rollout_n: 4
    rollout_logprob_micro_batch: 1
    ref_logprob_micro_batch: 1
    max_prompt_length: 80
    max_response_length: 8
    max_num_seqs: 16
    lora_rank: 8
    allocator_trace_enabled: true
  - {<<: *common, configuration_id: mb16, actor_micro_batch: 16}

device: host
device_capacity_mib: 14000
# Far below the usual 95%, so that it lies between the two peaks.
memory_margin_limit_mib: 11400
max_trace_gap_ms: 10000  # two dozen processes start at once, perhaps on two cores

resource_cap:
  payload_timeout_seconds: 1500
  wall_minutes_per_allocation: 27
  maximum_reserved_gpu_hours: 0.9
