"""Prompts and rewards for the trl trainer. Runs in the trainer's environment."""

import itertools
import random
import runpy
from collections.abc import Callable, Iterator
from typing import Any

Row = dict[str, Any]
_DIGITS = range(1, 10)


def generated_rows(tokenizer: Any, length: int, seed: int) -> Iterator[Row]:
    """Sums of digits, each with as many terms as fit in `length` tokens."""
    draw = random.Random(seed)
    while True:
        terms = draw.choices(_DIGITS, k=length)
        while len(terms) > 1 and (excess := _tokens(tokenizer, _question(terms)) - length) > 0:
            del terms[-min(len(terms) - 1, max(1, excess // 4)) :]
        yield {"prompt": _question(terms), "ground_truth": str(sum(terms))}


def _question(terms: list[int]) -> str:
    return " + ".join(map(str, terms)) + " ="


def _tokens(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text)["input_ids"])


def parquet_rows(path: str, tokenizer: Any, length: int) -> Iterator[Row]:
    """The rows of a file in verl's format whose prompts fit in `length` tokens, in order."""
    import pyarrow.parquet

    batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
    for row in itertools.chain.from_iterable(batch.to_pylist() for batch in batches):
        chat = row["prompt"]
        if tokenizer.chat_template is None:
            prompt = "\n".join(message["content"] for message in chat)
        else:
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        if _tokens(tokenizer, prompt) <= length:
            yield {
                "prompt": prompt,
                "ground_truth": str(row["reward_model"]["ground_truth"]),
                "data_source": row.get("data_source"),
                "extra_info": row.get("extra_info"),
            }


def answer_reward(completions: list[str], ground_truth: list[str], **_: Any) -> list[float]:
    """1 for holding the answer, and up to 0.1 for variety.

    An untrained model is mostly wrong, and equal rewards would give GRPO no gradient.
    """
    return [
        (answer in text) + 0.1 * len(set(text)) / (len(text) + 1)
        for text, answer in zip(completions, ground_truth, strict=True)
    ]


def own_reward(path: str) -> Callable[..., list[float]]:
    """Wrap a file's verl-style compute_score as a reward function for trl."""
    compute_score = runpy.run_path(path)["compute_score"]

    def reward(completions: list[str], **columns: Any) -> list[float]:
        keys = ("data_source", "ground_truth", "extra_info")
        scores = (
            compute_score(solution_str=text, **{key: columns[key][index] for key in keys})
            for index, text in enumerate(completions)
        )
        return [float(score["score"] if isinstance(score, dict) else score) for score in scores]

    return reward
