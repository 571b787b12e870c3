"""Count the prompt tokens of a parquet file in verl's format."""

import math
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...protocols.errors import InputError, Problem, first_line

SAMPLED_ROWS = 2000
_GIVE_LENGTH = "or give --prompt-tokens instead."


def count_prompt_tokens(path: Path, model_id: str, revision: str | None) -> list[int]:
    """Count the tokens of a sample of prompts. It spans the whole file, which may be sorted."""
    try:
        from pyarrow import ArrowException, parquet
        from transformers import AutoTokenizer
    except ImportError as error:
        fix = f"install rlvram[data], {_GIVE_LENGTH}"
        raise InputError(Problem(str(path), f"needs {error.name} to be read.", fix)) from None
    try:
        file = parquet.ParquetFile(path)
        stride = max(1, math.ceil(file.metadata.num_rows / SAMPLED_ROWS))
        batches = file.iter_batches(SAMPLED_ROWS, columns=["prompt"])
        rows = chain.from_iterable(batch.column("prompt") for batch in batches)
        prompts = [row.as_py() for row in islice(rows, 0, None, stride)]
    except (ArrowException, OSError, KeyError):
        prompts = []
    if not prompts:
        cause = "is not a parquet file with rows in a `prompt` column."
        raise InputError(Problem(str(path), cause, "give a file that verl trains on."))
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
