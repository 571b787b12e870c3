"""GRPO with LoRA through trl, for the configuration in RLVRAM_CONFIG.

A script for the trainer's environment, where rlvram need not be installed.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import rlvram_evidence as evidence
import trl_prompts as prompts

# As in the verl runs, so that the two trainers do the same work.
LEARNING_RATE = 3e-6
KL_COEFFICIENT = 0.001
STEP_METRICS = ("loss", "grad_norm", "learning_rate", "num_tokens", "epoch", "reward", "kl")


def report(event: dict[str, Any]) -> None:
    """Record an event from the first process only, since all processes move in step."""
    if os.environ.get("RANK", "0") == "0":
        evidence.append_event(event)


def reporting_trainer() -> Any:
    """Subclass trl's trainer to report stages and steps. A renamed method loses its stage."""
    import torch
    from trl import GRPOTrainer

    class ReportingTrainer(GRPOTrainer):  # type: ignore[misc]
        """trl's trainer, which also reports each stage as it starts."""

        stage = ""

        def enter(self, stage: str) -> None:
            if stage != self.stage:
                self.stage = stage
                report({"stage": stage})

        def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
            self.enter("rollout")
            return super()._generate_and_score_completions(*args, **kwargs)

        def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
            self.enter("actor_update" if torch.is_grad_enabled() else "reference_logprob")
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)

        def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
            self.enter("checkpoint")
            return super()._save_checkpoint(*args, **kwargs)

        def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            super().log(logs, *args, **kwargs)  # adds GRPO's own metrics to `logs`
            if "loss" in logs:  # the closing summary has none
                metrics = {name: _finite(logs.get(name)) for name in STEP_METRICS}
                report({"step": self.state.global_step} | metrics)

    return ReportingTrainer


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def training_rows(
    source: str | None, row: dict[str, Any], tokenizer: Any, seed: int
) -> list[prompts.Row]:
    batch, length = row["train_batch_size"], row["max_prompt_length"]
    count = batch * row["total_training_steps"]
    if row["train_max_samples"] > 0:
        count = min(count, row["train_max_samples"])
    if source:
        available = prompts.parquet_rows(source, tokenizer, length)
    else:
        report({"note": "The prompts are generated, and prompts and responses have full length."})
        available = prompts.generated_rows(tokenizer, length, seed)
    try:
        rows = list(itertools.islice(available, count))
    except (LookupError, TypeError, ValueError) as error:
        evidence.configuration_error(f"{source} is no parquet file in verl's format: {error!r}.")
    if len(rows) < batch:
        evidence.configuration_error(
            f"{source} has {len(rows)} prompts of at most {length} tokens; a batch needs {batch}."
        )
    return rows


def training_settings(options: argparse.Namespace, row: dict[str, Any], seed: int) -> Any:
    import torch
    from trl import GRPOConfig

    on_gpu = options.device == "cuda"
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    sequences_per_process = row["train_batch_size"] * row["rollout_n"] // row["gpu_count"]
    full_length = {"min_new_tokens": row["max_response_length"]}
    return GRPOConfig(
        output_dir=options.work,
        seed=seed,
        use_cpu=not on_gpu,
        bf16=bf16,
        model_init_kwargs={"dtype": "bfloat16" if bf16 else "float32", "device_map": None},
        gradient_checkpointing=on_gpu,  # a CPU has no time to compute everything twice
        ddp_backend="gloo" if not on_gpu and row["gpu_count"] > 1 else None,
        ddp_find_unused_parameters=False,
        per_device_train_batch_size=row["actor_micro_batch"],
        gradient_accumulation_steps=sequences_per_process // row["actor_micro_batch"],
        num_generations=row["rollout_n"],
        max_completion_length=row["max_response_length"],
        generation_kwargs=None if options.prompts else full_length,
        max_steps=row["total_training_steps"],
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        beta=KL_COEFFICIENT,
        shuffle_dataset=False,
        save_strategy="steps" if row["save_freq"] > 0 else "no",
        save_steps=max(1, row["save_freq"]),
        save_total_limit=row["max_actor_ckpt_to_keep"],
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        dataloader_pin_memory=False,
    )


def train(options: argparse.Namespace, row: dict[str, Any], seed: int) -> None:
    report({"stage": "initializing"})  # before the imports, which take memory too
    gc.disable()  # the collector would spend seconds rescanning modules that never go away
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer

    gc.freeze()
    gc.enable()
    if options.device == "cuda":
        if (seen := torch.cuda.device_count()) != row["gpu_count"]:
            evidence.configuration_error(
                f"torch {torch.__version__} sees {seen} GPUs, but the run has {row['gpu_count']}. "
                "Install a CUDA build of torch that suits the driver."
            )
        evidence.check_gpu_uuids()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    rows = training_rows(options.prompts, row, tokenizer, seed)
    trainer = reporting_trainer()(
        model=options.model,
        args=training_settings(options, row, seed),
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(rows),
        reward_funcs=prompts.own_reward(options.reward)
        if options.reward
        else prompts.answer_reward,
        peft_config=LoraConfig(
            r=row["lora_rank"],
            lora_alpha=row["lora_alpha"],
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        ),
    )
    trainer.train()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="the model's folder")
    parser.add_argument("--device", required=True, choices=("cpu", "cuda"))
    parser.add_argument("--work", required=True, help="a folder for checkpoints")
    parser.add_argument("--prompts", help="a parquet file; without it, prompts are generated")
    parser.add_argument("--reward", help="a Python file with compute_score")
    row = json.loads(Path(os.environ["RLVRAM_CONFIG"]).read_bytes())
    train(parser.parse_args(), row, int(os.environ["RLVRAM_SEED"]))


if __name__ == "__main__":
    main()
