"""Save one checkpoint in the run's own folder, as the script would, and delete it again."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlvram_verl.script_settings import ABSENT, MODEL, select

_GIB = 2**30
_SPARE_BYTES = _GIB  # the campaign's records go to the same disk
# A weight in fp32, Adam's two states, and the copy that `save_contents` can add for Hugging Face.
_SAVED_BYTES_PER_PARAMETER, _SAVED_BYTES_WITH_LORA = 16, 8
_TRACKER = "latest_checkpointed_iteration.txt"


def obstacle(config: dict[str, Any], folder: Path, has_critic: bool) -> str:
    """Say why no checkpoint may be saved in `folder`. Empty if one may."""
    if select(config, "trainer.default_hdfs_dir") not in (ABSENT, None):
        return "it would also go to HDFS"
    lora_keys = ("actor_rollout_ref.model.lora_rank", "actor_rollout_ref.model.lora.rank")
    has_lora = any(select(config, key) not in (ABSENT, None, 0) for key in lora_keys)
    sizes = {MODEL: _SAVED_BYTES_WITH_LORA if has_lora else _SAVED_BYTES_PER_PARAMETER}
    if has_critic:
        sizes["critic.model.path"] = _SAVED_BYTES_PER_PARAMETER
    needed = _SPARE_BYTES
    for key, bytes_per_parameter in sizes.items():
        if not (parameters := _parameters(str(select(config, key)))):
            return "the model's files were not found, so the checkpoint's size is unknown"
        needed += parameters * bytes_per_parameter
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        return (
            f"it may need {needed / _GIB:,.1f} GiB, and the campaign's disk has "
            f"{free / _GIB:,.1f} GiB free"
        )
    return ""


def save_and_delete(trainer: Any, folder: Path) -> None:
    """Call verl's own save. If this process is killed, the search deletes what is left."""
    try:
        trainer._save_checkpoint()
        if finish := getattr(trainer.actor_rollout_wg, "async_calls_finalize_fn_exec", None):
            finish(blocking=True)  # Megatron may go on writing in the background
    finally:
        shutil.rmtree(folder / f"global_step_{trainer.global_steps}", ignore_errors=True)
        with suppress(OSError):
            (folder / _TRACKER).unlink()


def model_files(model: str) -> tuple[dict[str, Any], list[Path]]:
    """Give a model's config.json and its files of weights. Both are empty if it is not on disk."""
    folder = Path(model).expanduser()
    try:
        if not folder.is_dir():
            from huggingface_hub import hf_hub_download

            folder = Path(hf_hub_download(model, "config.json", local_files_only=True)).parent
        described = json.loads((folder / "config.json").read_text())
    except (ImportError, OSError, ValueError):
        return {}, []
    return described, list(folder.glob("*.safetensors")) or list(folder.glob("*.bin"))


def _parameters(model: str) -> int:
    """Count a model's parameters from the size of its files, erring high."""
    described, files = model_files(model)
    stored_bytes = sum(file.stat().st_size for file in files if file.is_file())
    if "quantization_config" in described:
        return stored_bytes * 2
    is_fp32 = "float32" in (described.get("dtype"), described.get("torch_dtype"))
    return stored_bytes // (4 if is_fp32 else 2)
