"""Which trainer wrote a log."""

from enum import Enum


class Trainer(Enum):
    """Whose settings advice names."""

    VERL = "verl"
    TRL = "trl"  # and transformers' Trainer, whose settings it shares
    SLIME = "slime"
    OTHER = "other"


# The first row that a log matches decides. Trainers borrow each other's helpers, and an
# environment is often named after one, so a sign is a folder inside the package. Digits are 0.
_SIGNS: tuple[tuple[Trainer | None, str], ...] = (
    (
        Trainer.VERL,
        "actor_rollout_ref|WorkerDict|TaskRunner|/verl/trainer/|/verl/workers/|verl.trainer."
        "|/verl/single_controller/|/verl/experimental/|vLLMHttpServer|SGLangHttpServer|main_ppo",
    ),
    (
        Trainer.SLIME,
        "TrainRayActor|RolloutManager|SGLangEngine pid|/slime/backends/|/slime/ray/|/slime/rollout/"
        "|/slime/utils/|/slime/train|--rollout-num-gpus|--sglang-|: {'train/"
        "|/slime_plugins/|RolloutRayActor|Creating placement group with|--actor-num-gpus-per-node",
    ),
    (
        Trainer.OTHER,
        "openrlhf/cli/|openrlhf/trainer/|openrlhf.cli.|PolicyModelActor|/nemo_rl/|/skyrl_train/"
        "|/areal/engine/|/torchtitan/train|/torchtune/training/",
    ),
    (
        Trainer.TRL,
        "/trl/trainer/|/trl/generation/|/trl/extras/|/trl/experimental/|/trl/scripts/|vllm_client"
        "|/transformers/train|trl_grpo.py|{'loss': |per_device_train_batch_size|GRPOConfig"
        "|GRPOTrainer|SFTConfig|TrainingArguments|Server is not up yet|`trl vllm-serve"
        "|/trl/models/|-packages/trl/",
    ),
    (Trainer.OTHER, "/deepspeed/runtime/|/deepspeed/launcher/|/deepspeed/ops/|lightning/"),
    (
        Trainer.VERL,
        "/verl/utils/|/verl/models/|/verl/protocol|0 - actor/|0 - critic/"
        "|algorithm.adv_estimator|trainer.n_gpus_per_node",
    ),
    # A worker's traceback does not show who called it. A main program's shows all.
    (None, " pid=|ray::|/ray/_private/"),
    (
        Trainer.OTHER,
        ", in <module>|/torch/nn/|/torch/_tensor.py|/torch/autograd/|/torch/optim/"
        "|[rank0]: Traceback",
    ),
)
_ROWS = [signs.encode().split(b"|") for _, signs in _SIGNS]


class LoggedTrainer:
    """Keeps the surest sign of a trainer that a log has shown."""

    def __init__(self) -> None:
        self._row = len(_ROWS)

    def read(self, text: bytes) -> None:
        text = text.replace(b"\\", b"/")  # Windows' paths
        for row, signs in enumerate(_ROWS[: self._row]):
            if any(sign in text for sign in signs):
                self._row = row
                return

    @property
    def trainer(self) -> Trainer | None:
        return _SIGNS[self._row][0] if self._row < len(_ROWS) else None

    def kept_lines(self) -> list[str]:
        if self._row == len(_ROWS):
            return []
        return [f"[rlvram: sign of the trainer:] {_ROWS[self._row][0].decode()}"]
