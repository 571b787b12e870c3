"""The settings with which a search starts verl to probe it, and those that a restart may take."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ....estimate.calibration.estimator import Prediction
from ....estimate.launches import script_cases
from ....estimate.metadata.local_models import LocalModels
from ....estimate.observations import calibrated_estimator
from ....frameworks.verl.keys import ACTOR, ROLLOUT
from ....frameworks.verl.launched import AGENT_WORKERS, DEFAULT_AGENT_WORKERS
from ....frameworks.verl.scripts.batches import Batches, row_problems, why_idle
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.search_axes import Columns
from ....frameworks.verl.tunables import TUNABLE
from ....protocols.errors import InputError
from ....protocols.planning.load import plan_from_document
from ....protocols.probing.stages import (
    OFFLOAD_COLUMNS,
    RESTART_COLUMNS,
    SPLIT_COLUMNS,
    UTILIZATION,
)
from ....protocols.search.candidates import SPEED
from ....protocols.vocabulary import Label
from .found import ModelShape
from .request import FitRequest, parsed_row

_TP_SIZE, _EAGER, _SEQUENCES = "rollout_tp_size", "enforce_eager", "max_num_seqs"
_FUSED = "use_fused_kernels"
# With fewer prompts, their lengths would be no fair sample. A CPU generates too slowly for more.
_LEAST_PROMPTS_ON_GPUS, _LEAST_PROMPTS_ON_A_CPU = 32, 8
_LEAST_SEQUENCES_OF_A_GPU = 4
_LEAST_RUNNING_SEQUENCES = 16
_UTILIZATION_STEP, _LEAST_UTILIZATION, _MOST_UTILIZATION = 0.15, 0.2, 0.9
# verl's fused loss takes the logits as they leave the last layer. Other families cap or scale them.
_FUSED_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"),
    *("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"),
)


@dataclass(frozen=True)
class StartUps:
    """One script's start-ups and restarts. Each start is laid over the baseline's columns."""

    request: FitRequest
    script: Script
    document: Mapping[str, Any]
    baseline: Columns
    own: Batches
    shape: ModelShape
    held: set[str]
    values: Mapping[str, list[Any]]

    @property
    def on_gpus(self) -> bool:
        return self.request.resources.device != "host"

    def starts(self) -> list[Columns]:
        """The ladder of start-ups. The last may be one for a KV cache that is too small."""
        first = {"total_training_steps": 1, **self._lean_training()}
        first |= self._cut_batch(first)
        for column in self.restarts:  # a value that the user excludes is of no use
            if column in self.values and self.own.columns[column] not in self.values[column]:
                first[column] = self._leaner(column, None)[-1]
        ladder = [first]
        if self.on_gpus:
            ladder = self._ladder(self._predicted_to_fit(first))
            ladder.append(self._with_larger_cache(ladder[0], ladder[-1]))
        distinct = [start for number, start in enumerate(ladder) if start not in ladder[:number]]
        return [distinct[0], *filter(self._is_accepted, distinct[1:])]

    @cached_property
    def restarts(self) -> dict[str, list[Any]]:
        """For each column that needs another start-up, the values that verl would accept."""
        own, found = self.own.columns, {}
        for column in RESTART_COLUMNS:
            if column in self.values:
                values = self.values[column]
            elif self.on_gpus and self._is_free(column) and own[column] is not None:
                values = [own[column], *self._usual_values(column)]
            else:
                continue
            accepted = sorted({v for v in values if self._is_accepted_value(column, v)})
            if accepted and accepted != [own[column]]:
                found[column] = accepted
        return found

    def _is_free(self, column: str) -> bool:
        has_effect = self.own.settings.keys(column) and not why_idle(self.own, column)
        return bool(has_effect) and column not in self.held

    def _problems(self, columns: Columns) -> list[str]:
        row = parsed_row("probes", self.baseline | columns)
        nodes = self.document.get("allocation_nodes", 1)
        return [each.cause for each in row_problems(row, self.own.settings, nodes)]

    def _is_accepted(self, columns: Columns) -> bool:
        """Whether these columns add nothing to what verl would refuse of the baseline."""
        return set(self._problems(columns)) <= self._own_problems

    @cached_property
    def _own_problems(self) -> set[str]:
        return set(self._problems({}))

    def _is_accepted_value(self, column: str, value: Any) -> bool:
        if column != _TP_SIZE or value == self.own.columns[column]:
            return True
        heads, shared = self.shape.attention_heads, self.shape.key_value_heads
        if heads and shared and (heads % value or (shared % value and value % shared)):
            return False
        return self._is_accepted({column: value})

    def _usual_values(self, column: str) -> list[Any]:
        settings, own = self.own.settings, self.own.columns[column]
        if column == UTILIZATION:
            tunable = TUNABLE[column]
            percents = range(round(100 * tunable.least), round(100 * tunable.most) + 1)
            return [percent / 100 for percent in percents]
        if column == _TP_SIZE:
            others = (f"{ROLLOUT}.{x}_parallel_size" for x in ("data", "expert", "pipeline_model"))
            if settings.other_pools or any(settings.count(key, unset=1) != 1 for key in others):
                return []  # the sizes depend on each other
            on_a_node = self.own.all_gpus // self.document.get("allocation_nodes", 1)
            sizes = [size for size in range(1, on_a_node + 1) if on_a_node % size == 0]
            # Whatever the model's heads, a divisor of the script's size splits them too.
            return [size for size in sizes if self.shape.attention_heads or own % size == 0]
        if column == _SEQUENCES:  # vLLM wants a token of its batch for each
            most = self.own.columns["max_num_batched_tokens"] or own
            sizes = [own // 4, own // 2, own * 2, own * 4]
            return [size for size in sizes if _LEAST_RUNNING_SEQUENCES <= size <= most]
        if column == _FUSED:
            can_fuse = (
                self.shape.model_type in _FUSED_MODEL_TYPES
                and settings.engine.name == "FSDP"
                and not settings.flag(f"{ACTOR}.calculate_sum_pi_squared")
                and not settings.flag("distillation.enabled")
            )
            return [True, False] if can_fuse else []
        return [False, True]

    def _lean_training(self) -> Columns:
        """The smallest split of each stage, and the offload that a probe can switch off again."""
        own, columns = self.own, Columns()
        for _, micro_batch, budget in SPLIT_COLUMNS.values():
            if own.is_used(micro_batch) and self._is_free(micro_batch):
                columns[micro_batch] = own.unit
            least = own.least_token_budget(budget)
            if least and own.is_used(budget) and self._is_free(budget):
                columns[budget] = least
        if own.settings.is_partial:  # a config that was not read may choose dynamic batches
            columns = {name: size for name, size in columns.items() if own.columns[name]}
        for column in OFFLOAD_COLUMNS if self.on_gpus else ():
            if self._is_free(column) and (own.has_critic or not column.startswith("critic_")):
                columns[column] = True
        return columns

    def _cut_batch(self, start: Columns) -> Columns:
        """Cut the batch down to the fewest prompts that probing needs and that verl accepts."""
        own, settings = self.own, self.own.settings
        prompts, responses = own.columns["train_batch_size"], own.responses
        if not (prompts and own.gpus and settings.keys("train_batch_size")):
            return {}
        # Every GPU, and with the legacy trainer every agent worker, takes an equal share.
        workers = settings.count(AGENT_WORKERS, unset=DEFAULT_AGENT_WORKERS) if self.on_gpus else 1
        shares = math.lcm(own.gpus, math.gcd(workers or prompts, prompts * (responses or 1)))
        step = shares // math.gcd(shares, responses or 1)
        least = max(
            _LEAST_PROMPTS_ON_GPUS if self.on_gpus else _LEAST_PROMPTS_ON_A_CPU,
            math.ceil(_LEAST_SEQUENCES_OF_A_GPU * own.gpus / (responses or 1)),
        )
        for size in range(math.ceil(least / step) * step, prompts, step)[:64]:
            columns = {"train_batch_size": size}
            is_apart = settings.is_set_apart("critic.ppo_mini_batch_size", f"{ACTOR}.ppo_mini")
            if own.may_have_critic and (is_apart or "critic_mini_batch_size" in own.changes):
                columns["critic_mini_batch_size"] = size
            if generated := own.columns["generation_batch_size"]:
                # A larger one makes up for prompts that are filtered out, so it keeps its ratio.
                larger = size * math.ceil(generated / prompts)
                is_part = generated < prompts
                columns["generation_batch_size"] = math.gcd(generated, size) if is_part else larger
            if self._is_accepted(start | columns):
                return columns
        return {}

    def _leaner(self, column: str, present: Any) -> list[Any]:
        """The accepted values that need less memory than the present one, the nearest first."""
        sign = int(TUNABLE[column].memory)
        values = sorted(self.restarts.get(column, []), key=lambda value: -sign * value)
        values = values or [self.own.columns[column]]
        return [each for each in values if present is None or sign * each < sign * present]

    def _stepped(self, start: Columns, column: str, aim: float | None = None) -> Columns:
        """Give the column the leaner value nearest to `aim`, or else the next, if it has one."""
        present = start.get(column, self.own.columns[column])
        if present is None or not (values := self._leaner(column, present)):
            return start
        nearest = values[0] if aim is None else min(values, key=lambda value: abs(value - aim))
        return start | {column: nearest}

    def _with_smaller_share(self, start: Columns) -> Columns:
        share = start.get(UTILIZATION, self.own.columns[UTILIZATION]) or 0
        if share <= _LEAST_UTILIZATION:
            return start
        return self._stepped(start, UTILIZATION, max(_LEAST_UTILIZATION, share - _UTILIZATION_STEP))

    def _with_lean_engine(self, start: Columns) -> Columns:
        return self._stepped(self._stepped(start, _EAGER), _SEQUENCES, aim=0)

    def _ladder(self, first: Columns) -> list[Columns]:
        eager = self._with_lean_engine(self._with_smaller_share(first))
        spread = self._stepped(self._stepped(eager, _TP_SIZE), _FUSED)
        return [first, eager, self._with_smaller_share(spread)]

    def _with_larger_cache(self, first: Columns, leanest: Columns) -> Columns:
        own, start = self.own.columns, dict(leanest)
        share = first.get(UTILIZATION, own[UTILIZATION]) or 0
        aim = min(_MOST_UTILIZATION, share + 2 * _UTILIZATION_STEP)
        if larger := [each for each in self.restarts.get(UTILIZATION, []) if each > share]:
            start[UTILIZATION] = min(larger, key=lambda value: abs(value - aim))
        lengths = own["max_prompt_length"], own["max_response_length"]
        # With several turns, the engine's context is not one prompt and one response.
        is_one_turn = not self.own.settings.flag(f"{ROLLOUT}.multi_turn.enable")
        is_free = self._is_free("max_model_len") and "max_model_len" not in self.request.fixed
        is_longer = all(lengths) and sum(lengths) < (own["max_model_len"] or math.inf)
        if is_longer and is_one_turn and is_free and self.request.maximize == SPEED:
            start["max_model_len"] = sum(lengths)
        return start

    def _predicted_to_fit(self, first: Columns) -> Columns:
        """Keep the script's rollout settings, unless they are predicted to fail and others not."""
        try:
            if not _is_expected_to_fail(*self._predictions([first])):
                return first
            starts = list(self._other_rollouts(first))
            predicted = zip(starts, self._predictions(starts), strict=True)
        except InputError:  # nothing can be predicted
            return first
        hopeful = [(start, each) for start, each in predicted if not _is_expected_to_fail(each)]
        likely = (start for start, each in hopeful if each.predicted_state == Label.WITHIN_MARGIN)
        leanest = min(hopeful, key=lambda pair: pair[1].peak_mib)[0] if hopeful else first
        return next(likely, leanest)

    def _other_rollouts(self, first: Columns) -> Iterator[Columns]:
        """Yield starts with other rollout settings, the smallest changes first."""
        own = first.get(UTILIZATION, self.own.columns[UTILIZATION])
        shares = self.restarts.get(UTILIZATION, [])
        if UTILIZATION not in self.values:
            shares = [share for share in shares if round(100 * share) % 5 == 0]
        engines = [first, self._with_lean_engine(first)]
        while (spread := self._stepped(engines[-1], _TP_SIZE)) != engines[-1]:
            engines.append(spread)
        for start in engines:
            yield start
            for share in sorted(shares, key=lambda each: abs(each - own)):
                yield start | {UTILIZATION: share}

    def _predictions(self, starts: list[Columns]) -> list[Prediction]:
        """Predict each start over the proof's steps, since probes also meet the optimizer."""
        steps = {"total_training_steps": self.baseline["total_training_steps"]}
        rows = [
            self.baseline | start | steps | {"configuration_id": f"start{number}"}
            for number, start in enumerate(starts)
        ]
        cap = self.document["resource_cap"] | {"maximum_reserved_gpu_hours": 10**9}
        document = {**self.document, "configurations": rows, "resource_cap": cap}
        plan = plan_from_document(document, self.script.folder / "starts.json")
        gpu = {"accelerator": self.request.resources.accelerator}
        cases = script_cases(plan, LocalModels({}), stated=gpu, script=self.script)
        return list(map(calibrated_estimator([]).predict, cases))


def _is_expected_to_fail(prediction: Prediction) -> bool:
    return prediction.verdict == "no" or prediction.predicted_state == Label.MEMORY_FAILURE
