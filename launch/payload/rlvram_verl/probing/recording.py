"""Keep what each stage of a real step was given, and turn such rows into a batch again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import NonTensorStack
from verl.utils import tensordict_utils

from .batches import IMAGES, Fields, Sample
from .engines import replaced

# The stages that each role's engine runs: its forward pass, and its update.
_STAGES = {
    "actor": ("actor_logprob", "actor_update"),
    "ref": ("reference_logprob", None),
    "critic": ("critic_values", "critic_update"),
}
# These describe one call, and verl sets them anew or does without.
_OF_ONE_CALL = (
    *("global_token_num", "images_seqlens", "indices"),
    *("update_lr_scheduler", "disable_auto_offload"),
)


class Recording:
    """The inputs of one worker process's stages, as its engines got them."""

    def __init__(self, *, keeps_all_rows: bool) -> None:
        self.keeps_all_rows = keeps_all_rows
        self.samples: dict[str, Sample] = {}
        self.roles: dict[str, str] = {}
        self.lengths: dict[str, list[tuple[str, int, int]]] = {}  # each row's prompt, and tokens
        self.has_images = False
        self.error: Exception | None = None  # why a batch could not be kept
        self._is_without_adapter = False

    @contextmanager
    def watching(self, role: str, engine: Any) -> Iterator[None]:
        def watch(name: str, stage: str) -> Any:
            original = getattr(engine, name)

            def call(data: Any, *args: Any, **options: Any) -> Any:
                try:
                    sample = self._keep(role, stage, data)
                except Exception as error:  # the real step must go on, for it may give a label
                    self.error = self.error or error
                    return original(data, *args, **options)
                output = original(data, *args, **options)
                sample.options["sp_size"] = tensordict_utils.get(data, "sp_size", 1)
                return output

            return replaced(engine, name, call)

        disable_adapter = engine.disable_adapter

        def note_reference() -> Any:
            self._is_without_adapter = True
            return disable_adapter()

        forward, update = _STAGES[role]
        with ExitStack() as stack:
            stack.enter_context(replaced(engine, "disable_adapter", note_reference))
            stack.enter_context(watch("infer_batch", forward))
            if update:
                stack.enter_context(watch("train_batch", update))
            yield

    def _keep(self, role: str, stage: str, data: Any) -> Sample:
        new = taken_apart(data)
        if self._is_without_adapter:  # with LoRA, the reference is the actor without its adapter
            stage, new.options["no_lora_adapter"] = "reference_logprob", True
            self._is_without_adapter = False
        sample = self.samples.setdefault(stage, new._replace(rows=[]))
        if self.keeps_all_rows:
            sample.rows.extend(new.rows)
        elif not sample.rows:  # a copy, since a view would keep the whole batch alive
            first = new.rows[0].items()
            sample.rows.append({k: v.clone() if torch.is_tensor(v) else v for k, v in first})
        self.roles[stage] = role
        self.has_images |= any(row.get(IMAGES) for row in new.rows)
        self.lengths.setdefault(stage, []).extend(
            (str(row.get("uid") or hash(tuple(row["prompts"].tolist()))), *new.lengths(row))
            for row in new.rows
        )
        return sample


def taken_apart(data: Any) -> Sample:
    tensordict_utils.maybe_fix_3d_position_ids(data)
    columns, jagged, options = {}, set(), {}
    for key, value in data.items():
        if torch.is_tensor(value):
            columns[key] = value.unbind()
            if value.is_nested:
                jagged.add(key)
        elif key in _OF_ONE_CALL:
            continue
        elif isinstance(value, NonTensorStack):
            columns[key] = value.tolist()
        else:
            options[key] = tensordict_utils.get(data, key)
    rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
    return Sample(rows, frozenset(jagged), options)


def put_together(sample: Sample, rows: Sequence[Fields], **options: Any) -> Any:
    """Make verl's TensorDict of these rows, with the sample's options and then the given ones."""
    columns: dict[str, Any] = {}
    for key, first in rows[0].items():
        values = [row[key] for row in rows]
        if key in sample.jagged:
            ragged = first.dim() if key == "position_ids" else 1
            columns[key] = tensordict_utils.nested_tensor_from_tensor_list(values, ragged)
        else:
            columns[key] = torch.stack(values) if torch.is_tensor(first) else values
    options = sample.options | options
    if "max_response_len" in options:  # the legacy trainer's padded widths
        options["max_response_len"] = max(len(row["responses"]) for row in rows)
        options["max_seq_len"] = options["max_response_len"] + len(rows[0]["prompts"])
    return tensordict_utils.get_tensordict(columns, options)
