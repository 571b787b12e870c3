"""Count the prompt tokens of a parquet file in verl's format."""

from pathlib import Path
from typing import Any

from ...protocols.errors import InputError, Problem, first_line

SAMPLED_ROWS = 2000
_GIVE_LENGTH = "or give --prompt-tokens instead."


def count_prompt_tokens(path: Path, model_id: str, revision: str | None) -> list[int]:
    """Of the file's first rows, which are the ones that a short run trains on."""
    try:
        from pyarrow import ArrowException, parquet
        from transformers import AutoTokenizer
    except ImportError as error:
        fix = f"install rlvram[data], {_GIVE_LENGTH}"
        raise InputError(Problem(str(path), f"needs {error.name} to be read.", fix)) from None
    try:
        batches = parquet.ParquetFile(path).iter_batches(SAMPLED_ROWS, columns=["prompt"])
        prompts = next(batches).column("prompt").to_pylist()
    except (ArrowException, OSError, KeyError, StopIteration):
        cause = "is not a parquet file with rows in a `prompt` column."
        raise InputError(Problem(str(path), cause, "give a file that verl trains on.")) from None
    folder = Path(model_id).parent if Path(model_id).is_file() else model_id
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, revision=revision, trust_remote_code=False
        )
        return [_count(tokenizer, prompt) for prompt in prompts]
    except Exception as error:  # from the hub, the tokenizer or its chat template
        cause = f"cannot be counted with the tokenizer of {model_id}: {first_line(error)}"
        fix = f"check the model's tokenizer and the prompts' format, {_GIVE_LENGTH}"
        raise InputError(Problem(str(path), cause, fix)) from None


def _count(tokenizer: Any, prompt: str | list[dict[str, str]]) -> int:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not (tokens := len(tokenizer.encode(text, add_special_tokens=False))):
        raise ValueError("it gives no tokens")
    return tokens
