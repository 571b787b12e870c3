#!/bin/bash
set -e
source ./common.sh

if [ "$1" = fast ]; then LR=1e-4; else LR=2e-6; fi
python3 -m entry \
    algorithm.adv_estimator=grpo \
    data.train_files="$DATA" data.val_files="$DATA" \
    data.train_batch_size=4 data.max_prompt_length=32 data.max_response_length=4 \
    actor_rollout_ref.model.path="$MODEL" \
    actor_rollout_ref.model.lora_rank=8 \
    actor_rollout_ref.actor.optim.lr=$LR \
    actor_rollout_ref.actor.ppo_mini_batch_size=2 \
    actor_rollout_ref.actor.ppo_micro_batch_size=1 \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=2 \
    actor_rollout_ref.rollout.load_format=safetensors \
    actor_rollout_ref.rollout.max_num_seqs=4 actor_rollout_ref.rollout.max_model_len=36 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 \
    trainer.n_gpus_per_node=1 trainer.logger='[console,wandb]' \
    trainer.default_local_dir=checkpoints trainer.rollout_data_dir=dumps \
    trainer.save_freq=1 trainer.test_freq=1 trainer.total_epochs=15  2>&1 | tee train.log
