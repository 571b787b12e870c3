"""A verl log as its processes print it, and the ways in which real logs get mangled."""

import json
import pprint

TRAINER, WORKER, OTHER = (
    "TaskRunner pid=410",
    "WorkerDict pid=520",
    "WorkerDict pid=521, ip=10.0.0.2",
)
MODEL_PATH = "/opt/models/tuned"
CONFIG = {
    "actor_rollout_ref": {
        "actor": {
            "checkpoint": {"contents": ["model", "optimizer", "extra", "hf_model", "tokenizer"]},
            "fsdp_config": {"optimizer_offload": True, "param_offload": True, "wrap_policy": {}},
            "optim": {"betas": [0.9, 0.999], "lr": 1e-06, "max_norm": float("inf")},
            "ppo_micro_batch_size_per_gpu": 16,
            "ppo_mini_batch_size": 64,
            "strategy": "fsdp2",
            "use_dynamic_bsz": False,
            "use_kl_loss": True,
        },
        "model": {"external_lib": None, "lora_rank": 32, "path": MODEL_PATH},
        "ref": {"log_prob_micro_batch_size_per_gpu": 8},
        "rollout": {
            "gpu_memory_utilization": 0.65,
            "log_prob_micro_batch_size_per_gpu": 12,
            "n": 4,
            "name": "vllm",
            "tensor_model_parallel_size": 1,
            "top_k": -1,
        },
    },
    "algorithm": {"adv_estimator": "grpo", "kl_ctrl": {"kl_coef": 0.001, "type": "fixed"}},
    "data": {"max_prompt_length": 512, "max_response_length": 2048, "train_batch_size": 192},
    "trainer": {"logger": ["console", "wandb"], "n_gpus_per_node": 4, "nnodes": 1},
}
MODEL = {
    "architectures": ["Qwen2ForCausalLM"],
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "max_position_embeddings": 32768,
    "model_type": "qwen2",
    "num_attention_heads": 12,
    "num_hidden_layers": 28,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-06,
    "rope_scaling": {"factor": 4.0, "type": "yarn"},
    "sliding_window": None,
    "tie_word_embeddings": True,
    "vocab_size": 151936,
}
MODEL_PARAMETERS = 1_543_714_304
WARNINGS = (
    "/env/lib/example.py:8: FutureWarning: 'n' isn't used {any more}, see [1]",
    "  warnings.warn(",
    "2025-03-04 09:13:20,101\tINFO worker.py:1832 -- Started a local Ray instance.",
    "Loading checkpoint shards:  50%|█████     | 1/2 [00:01<00:01,  1.20s/it]",
)
# Only the mark tells these from the trainer's own lines.
DECOYS = ("                                   'n': 99}},", "7,", "}", '  "hidden_size": 64,', "{")
_HEADINGS = ("{'actor_rollout_ref'", "Model config", "step:")


def step_line(number, response_tokens):
    return (
        f"step:{number} - actor/entropy:0.31 - training/global_step:{number}"
        f" - response_length/mean:{response_tokens} - response_length/max:2048.0"
        " - response_length/clip_ratio:0.125 - response_length_non_aborted/mean:7.0"
        " - prompt_length/mean:np.float64(120.5) - prompt_length/max:300.0"
        " - prompt_length/clip_ratio:0.0 - timing_s/step:41.0 - perf/throughput:900.5"
    )


def config_lines(config=CONFIG, process=TRAINER):
    return [(process, line) for line in pprint.pformat(config).splitlines()]


def model_lines(model=MODEL):
    text = f"Model config after override: Qwen2Config {json.dumps(model, indent=2)}"
    return [(WORKER, line) for line in text.splitlines()]


def run_lines(config=CONFIG, model=MODEL, response_tokens=(609.0, 1618.25)):
    """Each line with the process that prints it."""
    steps = [(TRAINER, step_line(*each)) for each in enumerate(response_tokens, 1)]
    return [*config_lines(config), *model_lines(model), *steps]


def marked(process, has_colours=True):
    return f"\x1b[36m({process})\x1b[0m " if has_colours else f"({process}) "


def as_ray_prints(lines):
    return "".join(f"{marked(process)}{text}\n" for process, text in lines)


def mangled(lines, random):
    """The lines through Ray and a shared file, with breaks and other output anywhere."""
    has_colours, rate = random.random() < 0.5, random.choice([0.05, 0.3, 0.8])

    def other_output():
        texts = random.choices(WARNINGS + DECOYS, k=random.randint(1, 2))
        return "".join(f"{marked(OTHER, has_colours)}{text}\n" for text in texts)

    log = ""
    for process, text in lines:
        mark = marked(process, has_colours)
        cuts = random.randint(1, 4) if random.random() < rate else 0
        places = sorted(random.randint(1, len(text)) for _ in range(cuts))
        for start, end in zip([0, *places], [*places, len(text)], strict=True):
            line, harm = (
                mark + text[start:end],
                random.randrange(7) if random.random() < rate else -1,
            )
            if harm == 0:  # glued on, and the line's own end comes later or never
                log += line + other_output() + random.choice(["", "\n"])
            elif harm == 1:  # written into the middle of the line, or of its mark
                at = random.randint(0, len(line))
                if start == 0 and text.startswith(_HEADINGS):  # nothing else tells who prints it
                    at = max(at, min(len(mark) + 1, len(line)))
                log += f"{line[:at]}{other_output()}{line[at:]}\n"
            elif harm == 2:
                log += f"{line}\n{other_output()}"
            elif harm == 3:  # a progress bar ends no line
                log += f"\r{WARNINGS[-1]}{line}\n"
            elif harm == 4:
                log += f"{line}\x1b[32m [repeated 3x across cluster]\x1b[0m\n"
            elif harm == 5 and end == len(text):  # from the driver, or its own standard error
                log += f"{line}\n{random.choice(['', mark])}{random.choice(WARNINGS)}\n"
            else:
                log += f"{line}\n"
    outer = random.choice(["", "", "0: ", "[2025-03-04 09:13:{:02d}] "])
    lines = (outer.format(at % 60) + line for at, line in enumerate(log.split("\n")))
    return random.choice(["\n", "\r\n"]).join(lines)
