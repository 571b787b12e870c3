"""Run one probe of a training stage on all workers, from the driver, and measure it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from rlvram_verl.stages import enter_stage

from . import shapes
from .peaks import fullest
from .shapes import Shape, Split, StageFacts

STAGES = ("actor_logprob", "reference_logprob", "critic_values", "critic_update", "actor_update")
OFFLOAD_COLUMNS = {
    "actor": ("parameter_offload", "optimizer_offload"),
    "critic": ("critic_parameter_offload", "critic_optimizer_offload"),
}
_MOST_SKIPPED_STEPS = 20  # in fp16, the loss's scale halves until a gradient is finite


class Measurement(TypedDict):
    """The measured part of a ProbeResult."""

    peak_mib: float | None
    worker_peak_mib: float | None
    resting_mib: float | None
    seconds: float | None
    moving_seconds: float
    gradient_difference: float | None


def unmeasured() -> Measurement:
    return {
        "peak_mib": None,
        "worker_peak_mib": None,
        "resting_mib": None,
        "seconds": None,
        "moving_seconds": 0.0,
        "gradient_difference": None,
    }


class InvalidProbe(ValueError):
    """A probe that verl would refuse, or that shows nothing. The workers can still go on."""


class Runner:
    """Probes the stages that the workers saw in a real step. The rollout engine must be asleep."""

    def __init__(self, trainer: Any, workers: Any, seen: list[dict[str, StageFacts]]) -> None:
        """`workers` is a `RayWorkers`, and `seen` has each one's facts by stage."""
        self.trainer, self.workers, self._seen = trainer, workers, seen
        self.facts = {stage: facts for each in seen for stage, facts in each.items()}
        self.stages = [stage for stage in STAGES if stage in self.facts]
        self.has_images = any(facts.has_images for each in seen for facts in each.values())
        config = trainer.config
        rollout = config.actor_rollout_ref.rollout  # its lengths only default to the data's
        self.cap = (
            int(rollout.get("prompt_length") or config.data.max_prompt_length),
            int(rollout.get("response_length") or config.data.max_response_length),
        )
        self.is_proof = False  # its stages follow each other as in a step, and probes stand alone
        self._sections = {"actor": config.actor_rollout_ref.actor, "critic": config.get("critic")}
        self.batch = {"prompts": config.data.train_batch_size} | {
            f"{role}_mini_batch": section.ppo_mini_batch_size
            for role, section in self._sections.items()
            if f"{role}_update" in self.facts
        }
        self._own: Mapping[str, Any] = {}
        self._split_columns: Mapping[str, tuple[str, str, str]] = {}
        self._has_optimizer_state = False

    def use_script(
        self,
        own: Mapping[str, Any],
        batch: Mapping[str, int | None],
        split_columns: Mapping[str, tuple[str, str, str]],
    ) -> None:
        """Probe for the script's `own` columns and batch sizes, which this start-up cut down."""
        self._own, self._split_columns = own, split_columns
        self.batch |= {name: prompts for name, prompts in batch.items() if prompts}

    def sequences(self, stage: str) -> int:
        """Count the rows that one GPU splits at once: a mini batch, or a forward pass's step."""
        return self._per_gpu(
            stage, f"{_role(stage)}_mini_batch" if _is_update(stage) else "prompts"
        )

    def divisible_sequences(self, stage: str) -> int:
        """Give the number that a fixed micro batch must divide."""
        return max(1, self.sequences(stage) // self.facts[stage].layout.count_unit)

    def step_sequences(self, stage: str) -> int:
        return self._per_gpu(stage, "prompts") * self._epochs(stage)

    def lengths(self) -> list[tuple[int, list[int]]]:
        """Give the tokens of each real prompt, and of its responses."""
        stage, prompts = self.stages[0], dict[str, tuple[int, list[int]]]()
        replicas = {
            each[stage].replica: each[stage].lengths for each in self._seen if stage in each
        }
        for rows in replicas.values():
            for name, prompt, response in rows[: len(rows) // self._epochs(stage)]:
                prompts.setdefault(name, (prompt, []))[1].append(response)
        return list(prompts.values())

    def run(self, probe: Mapping[str, Any]) -> Measurement:
        """Run a Probe. Raises `InvalidProbe`, or the `WorkerFailure` of the first failing rank."""
        stage, settings = probe["stage"], probe["settings"]
        if stage not in self.stages:
            raise InvalidProbe(f"A step of this job has no stage {stage}.")
        split = self._split(stage, settings)
        if probe["batch"] == "uneven":
            return self._compare(stage, split, settings)
        if probe["batch"] == "real":
            work = self._real(stage, split, probe.get("sequences"))
        else:
            work = self._worst_case(stage, split, probe.get("response_tokens"))
        times: list[tuple[float, float]] = []
        enter_stage(stage)
        found = self._measure(lambda: times.extend(self.workers.call(*work)), settings, polls=False)
        found["seconds"], found["moving_seconds"] = (round(each, 6) for each in max(times))
        return found

    def measure(
        self, action: Callable[[], Any], settings: Mapping[str, Any] | None = None
    ) -> Measurement:
        """Measure the devices while the driver runs `action`, with the offload of `settings`."""
        return self._measure(action, settings or {}, polls=True)

    def _measure(
        self, action: Callable[[], Any], settings: Mapping[str, Any], *, polls: bool
    ) -> Measurement:
        self._make_optimizer_state()
        self._set_offload(settings)
        self.workers.call("start_meter", polls, self.is_proof)
        start = time.perf_counter()
        action()
        found = unmeasured()
        found["seconds"] = round(time.perf_counter() - start, 6)
        found.update(fullest(self.workers.call("stop_meter")))  # type: ignore[typeddict-item]
        return found

    def _set_offload(self, settings: Mapping[str, Any]) -> None:
        wanted = {role: tuple(map(settings.get, names)) for role, names in OFFLOAD_COLUMNS.items()}
        self.workers.call("set_offload", wanted)

    def _make_optimizer_state(self) -> None:
        """Make sure that Adam's state lies under every probe, as it does from the second step."""
        if self._has_optimizer_state:
            return
        for stage in filter(_is_update, self.stages):
            rows = [(2, 2)] * self.facts[stage].layout.count_unit
            for _ in range(_MOST_SKIPPED_STEPS):
                if not any(self.workers.call("lacks_optimizer_state", stage)):
                    break
                self.workers.call("run_made_up", stage, Shape(rows, Split(False, 1)), 0)
            else:
                raise RuntimeError(f"No gradient of {stage} is finite, so Adam never steps.")
        self._has_optimizer_state = True

    def _real(self, stage: str, split: Split, count: int | None) -> tuple[Any, ...]:
        whole = self.sequences(stage)
        count = count or whole
        per_step = whole if _is_update(stage) and count % whole == 0 else count
        if not split.dynamic and per_step % split.size:
            raise InvalidProbe(f"A micro batch of {split.size} does not divide {per_step} rows.")
        if split.dynamic:
            self._check_budget(stage, split, max(p + max(r) for p, r in self.lengths()))
        return "run_real", stage, split, count, per_step

    def _worst_case(self, stage: str, split: Split, response: int | None) -> tuple[Any, ...]:
        cap, count = (self.cap[0], response or self.cap[1]), self.sequences(stage)
        if split.dynamic:
            self._check_budget(stage, split, sum(cap))
        shortest = min(prompt for prompt, _ in self.lengths())
        shape = shapes.worst_case(split, self.facts[stage].layout, cap, count, shortest)
        return "run_made_up", stage, shape, max(0, count * sum(cap) - sum(map(sum, shape.rows)))

    def _check_budget(self, stage: str, split: Split, longest: int) -> None:
        budget = split.size * self.facts[stage].layout.budget_gpus
        if budget < longest:
            raise InvalidProbe(f"A budget of {budget} tokens cannot hold a sequence of {longest}.")

    def _compare(self, stage: str, split: Split, settings: Mapping[str, Any]) -> Measurement:
        if not _is_update(stage):
            raise InvalidProbe(f"{stage} has no gradient to compare.")
        own = self._split(stage, self._own)
        pair = shapes.uneven(own, split, self.facts[stage].layout, sum(self.cap))
        enter_stage(stage)
        self._set_offload(settings)
        lengths, distances, differ = zip(*self.workers.call("compare_gradients", stage, *pair))
        if own != split and not any(differ):
            raise InvalidProbe("Both splits gave the same micro batches, so nothing was compared.")
        if not (0 < sum(lengths) < math.inf and math.isfinite(sum(distances))):
            raise InvalidProbe("The gradient is 0 or not finite, so nothing was compared.")
        found = unmeasured()
        found["gradient_difference"] = math.sqrt(sum(distances) / sum(lengths))
        return found

    def _split(self, stage: str, settings: Mapping[str, Any]) -> Split:
        """Read a stage's split from `settings`. What they leave out is as the real step had it."""
        facts = self.facts[stage]
        values: list[Any] = [facts.dynamic, facts.micro_batch, facts.token_budget]
        for index, column in enumerate(self._split_columns.get(stage, ())):
            if settings.get(column) is not None:
                values[index] = settings[column]
        dynamic, micro_batch, budget = values
        if not (size := budget if dynamic else micro_batch):
            raise InvalidProbe(f"{stage} has no {'token budget' if dynamic else 'micro batch'}.")
        return Split(bool(dynamic), int(size))

    def _per_gpu(self, stage: str, size: str) -> int:
        responses = self.trainer.config.actor_rollout_ref.rollout.n
        return math.ceil(int(self.batch[size] * responses) / self.facts[stage].replicas)

    def _epochs(self, stage: str) -> int:
        return int(self._sections[_role(stage)].ppo_epochs) if _is_update(stage) else 1


def _role(stage: str) -> str:
    return stage.partition("_")[0]


def _is_update(stage: str) -> bool:
    return stage.endswith("_update")
