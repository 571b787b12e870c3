"""After a run's last step, pass the worst-case batch through each stage, then save and validate.

The order is that of a step: training stages, save, weight sync, validation. Each is recorded in
proof.jsonl as it happens, which results/run/proof.py reads.
"""

from __future__ import annotations

import functools
import inspect
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlvram_evidence import append_line
from rlvram_patches import Patches

from rlvram_verl.probing import proof_limits, proof_save, rollout, seam
from rlvram_verl.probing.training import InvalidProbe
from rlvram_verl.script_record import Record, plain_config
from rlvram_verl.script_settings import SAVE_FREQ, STEPS, TEST_FREQ, own_duties, select
from rlvram_verl.stages import enter_stage

CHECKPOINT, VALIDATION = "checkpoint", "validation"
_NAMES = {CHECKPOINT: "A save", VALIDATION: "Validation", rollout.WEIGHT_SYNC: "The weight sync"}
# An error with one of these words may come of too little memory, so it must end the run.
_MAY_BE_MEMORY = re.compile(
    r"memory|\boom\b|alloc|(cuda|hip) ?(driver )?error|blas|cudnn|miopen|[nr]ccl|gloo"
    r"|died|dead|killed|unavailable|timed? ?out",
    re.IGNORECASE,
)
_NO_SEAM = "The script's trainer does not pass its batches to verl's workers in the usual way."


def prove_after_steps(patches: Patches, orders: dict[str, Any]) -> None:
    """Run the proof once the trainer has logged its last step, so that it slows no step."""
    found: dict[str, Any] = {}
    seam.follow_trainer(
        patches,
        lambda runner: found.update(runner=runner),
        lambda reason: found.update(no_seam=reason),
    )

    def follow_logger(tracking: ModuleType) -> None:
        log = tracking.Tracking.log

        @functools.wraps(log)
        def log_then_prove(logger: Any, data: Any, step: Any, *args: Any, **options: Any) -> None:
            log(logger, data, step, *args, **options)
            is_last = step == orders["settings"][STEPS] and "timing_s/step" in data
            if is_last and not Path(orders["proof"]["log"]).exists():
                runner = found.get("runner")
                if trainer := runner.trainer if runner else _calling_trainer():
                    Proof(orders, trainer, runner, found.get("no_seam", _NO_SEAM)).run()

        tracking.Tracking.log = log_then_prove

    patches.add("verl.utils.tracking", follow_logger, "the worst-case batch is not run")


class Proof:
    """The stages that follow one run's steps. `runner` is None if the workers have no seam."""

    def __init__(self, orders: dict[str, Any], trainer: Any, runner: Any, no_seam: str) -> None:
        self._orders, self._trainer = orders, trainer
        self._runner, self._no_seam = runner, no_seam
        self._config = plain_config(trainer.config)
        self._folder = Path(orders["settings"]["trainer.default_local_dir"])
        self._not_covered: list[str] = []
        self._has_failed = False

    def run(self) -> None:
        trainer, runner = self._trainer, self._runner
        stages = list(runner.stages) if runner else []
        if runner:
            runner.is_proof = True
        else:
            self._not_covered.append(f"The worst-case batch was not run. {self._no_seam}")
        saves, validation_prompts = self._plan_save(), self._plan_validation()
        self._not_covered += proof_limits.of_job(self._config, runner.has_images) if runner else []
        worst_case = [*stages, rollout.WEIGHT_SYNC] if runner else []
        self._record("planned", worst_case=worst_case, not_covered=self._not_covered)

        # From verl 0.7.1, a step leaves the engine awake. Before, each generation wakes it.
        sleeps = hasattr(trainer, "checkpoint_manager") and bool(stages or saves)
        if sleeps:
            rollout.sleep(trainer)
        for stage in stages:
            probe = {"stage": stage, "settings": {}, "batch": "worst_case"}
            probe |= {"sequences": None, "response_tokens": None}
            self._pass(stage, functools.partial(runner.run, probe))
        if saves:
            self._measure(CHECKPOINT, lambda: proof_save.save_and_delete(trainer, self._folder))
        if sleeps:
            self._measure(rollout.WEIGHT_SYNC, lambda: rollout.sync_weights(trainer))
        if validation_prompts:
            self._measure(VALIDATION, lambda: _validate(trainer, validation_prompts))
        self._record("ended")

    def _plan_save(self) -> bool:
        """Decide whether to save, and note what is then not covered."""
        if not self._is_due("saves"):
            return False
        self._not_covered.append("Resuming from a checkpoint, which has a peak of its own.")
        if self._orders["settings"][SAVE_FREQ] > 0:  # the last step has saved
            return False
        why_not = self._obstacle("_save_checkpoint") or proof_save.obstacle(
            self._config, self._folder, getattr(self._trainer, "use_critic", False)
        )
        if why_not:
            self._not_covered.append(f"A save: {why_not}.")
        return not why_not

    def _plan_validation(self) -> int:
        """Decide on how many prompts to validate, and note what is then not covered."""
        if not self._is_due("validates") or self._orders["settings"][TEST_FREQ] > 0:
            return 0
        if getattr(self._trainer, "val_reward_fn", True) is None:  # verl would not validate
            return 0
        if why_not := self._obstacle("_validate"):
            self._not_covered.append(f"Validation: {why_not}.")
            return 0
        loader = self._trainer.val_dataloader
        whole = len(loader.dataset)
        prompts = min(whole, loader.batch_size or whole, _prompts_to_fill_engine(self._config))
        if prompts < whole:
            self._not_covered.append(
                f"The full validation set: only {prompts:,} of its {whole:,} prompts were run."
            )
        return prompts

    def _is_due(self, duty: str) -> bool:
        """Whether the user's own job validates, or saves."""
        started = Record(self._orders).first("started") or {}
        return bool(started.get(duty) or own_duties(self._config)[duty])

    def _obstacle(self, method: str) -> str:
        """Say why this method of the trainer is not to be called now. Empty if it is."""
        if not self._orders["proof"]["validates_and_saves"]:
            return "this run only screened its settings"
        trainer = self._trainer
        is_async = inspect.iscoroutinefunction(inspect.unwrap(trainer.fit))
        is_async |= select(self._config, "actor_rollout_ref.hybrid_engine") is False
        if is_async or getattr(trainer, "trainer_mode", "sync") != "sync":
            return "an asynchronous trainer goes on generating after its last step"
        code = getattr(inspect.unwrap(getattr(trainer, method, print)), "__code__", None)
        own_trainers = Path(sys.modules["verl"].__path__[0], "trainer").resolve()
        if code is None or not Path(code.co_filename).resolve().is_relative_to(own_trainers):
            return "the script's trainer does that in its own way, which may write to your files"
        return ""

    def _measure(self, stage: str, action: Callable[[], None]) -> None:
        runner = self._runner
        self._pass(stage, functools.partial(runner.measure, action) if runner else action)

    def _pass(self, stage: str, action: Callable[[], Any]) -> None:
        """Run a stage. Only an error that cannot come of memory lets the run keep its label."""
        name = _NAMES.get(stage, f"The worst-case batch in {stage}")
        if self._has_failed:  # other ranks may be waiting for the one that failed
            if stage in (CHECKPOINT, VALIDATION):
                self._record("skipped", stage=stage, reason=f"{name}: an earlier stage failed.")
            return
        self._record("started", stage=stage)
        enter_stage(stage)
        try:
            measured = action() or {}
        except Exception as error:
            if may_be_memory(error):
                raise
            self._has_failed = not isinstance(error, InvalidProbe)
            cause = _error_lines(error)[-1][:300]
            self._record("skipped", stage=stage, reason=f"{name}: it failed with {cause}")
        else:
            self._record("done", stage=stage, peak_mib=measured.get("peak_mib"))

    def _record(self, event: str, **details: Any) -> None:
        append_line(self._orders["proof"]["log"], {"event": event, **details})


def may_be_memory(error: BaseException) -> bool:
    """Whether a lack of memory may lie behind an error, or behind one that led to it."""
    earlier = error.__cause__ or error.__context__
    is_named = any(map(_MAY_BE_MEMORY.search, _error_lines(error)))
    return is_named or (earlier is not None and may_be_memory(earlier))


def _error_lines(error: BaseException) -> list[str]:
    """An error's own words, without the frames of any traceback that it quotes."""
    lines = f"{type(error).__name__}: {error}".splitlines()
    return [line for line in lines if line and not line[0].isspace()]


def _calling_trainer() -> Any:
    """Find the trainer whose loop is logging. That works in any release, and in a recipe."""
    frame = inspect.currentframe()
    while frame and not hasattr(frame.f_locals.get("self"), "actor_rollout_wg"):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _prompts_to_fill_engine(config: dict[str, Any]) -> int:
    """Count the validation prompts with which every replica runs `max_num_seqs` sequences."""

    def count(key: str, default: int = 1) -> int:
        value = select(config, key)
        return value if isinstance(value, int) and value > 0 else default

    section = "actor_rollout_ref.rollout"
    gpus = count("trainer.n_gpus_per_node") * count("trainer.nnodes")
    engines = math.ceil(gpus / count(f"{section}.tensor_model_parallel_size"))
    sequences = engines * count(f"{section}.max_num_seqs", 1024)
    return math.ceil(sequences / count(f"{section}.val_kwargs.n"))


def _validate(trainer: Any, prompts: int) -> None:
    """Call verl's own validation on the first prompts of its set."""
    loader = trainer.val_dataloader
    trainer.val_dataloader = [loader.collate_fn([loader.dataset[n] for n in range(prompts)])]
    try:
        trainer._validate()
    finally:
        trainer.val_dataloader = loader
