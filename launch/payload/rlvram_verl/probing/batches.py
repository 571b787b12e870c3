"""Build a probe's batch from the rows that a stage really got. It needs torch, but no verl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .shapes import Row

Fields = dict[str, Any]  # one sequence: its tensors and other values, by verl's key

IMAGES = "multi_modal_inputs"
_MASKS = ("response_mask", "loss_mask", "rollout_is_weights")
_SIGNED = ("advantages", "returns")
_LIKELY_LOG_PROB = -10.0


class Sample(NamedTuple):
    """A stage's real input, taken apart.

    The legacy trainer pads most fields, and the v1 trainer none. A loss can depend on that, so
    made-up rows keep the form of the real ones.
    """

    rows: list[Fields]
    jagged: frozenset[str]  # the keys whose rows differ in length
    options: dict[str, Any]  # the values that hold for the whole batch

    def lengths(self, row: Fields) -> Row:
        if "prompts" in self.jagged:
            return len(row["prompts"]), len(row["responses"])
        prompt = int(row["attention_mask"][: len(row["prompts"])].sum())
        return prompt, len(row["input_ids"]) - prompt

    def replayed(self, count: int) -> list[Fields]:
        """Repeat the real rows. A part is spread over all of them, as the short ones come first."""
        cycles, rest = divmod(count, len(self.rows))
        spread = [(2 * index + 1) * len(self.rows) // (2 * rest) for index in range(rest)]
        return self.rows * cycles + [self.rows[index] for index in spread]

    def random(self, lengths: Sequence[Row], vocabulary: int, seed: int) -> list[Fields]:
        """Make rows of random tokens, without images."""
        random = torch.Generator().manual_seed(seed)
        # The ends of a vocabulary hold the special tokens, such as an image's placeholder.
        texts = [
            torch.randint(vocabulary // 8, vocabulary // 2, (sum(row),), generator=random)
            for row in lengths
        ]
        return self._made_up(texts, lengths, seed)

    def shortened(self, lengths: Sequence[Row], seed: int) -> list[Fields]:
        """Make rows of the real rows' first tokens, without images.

        On random tokens, bf16's rounding alone can change a trained model's gradient by a quarter.
        """
        texts = []
        for real, (prompt, response) in zip(self.replayed(len(lengths)), lengths):
            text = real["input_ids"]
            if real.get(IMAGES):  # the rest of its prompt is mostly placeholders
                text = torch.cat([text[:prompt], text[self.lengths(real)[0] :]])
            texts.append(_cycled(text, prompt + response))
        return self._made_up(texts, lengths, seed)

    def _made_up(self, texts: list[Any], lengths: Sequence[Row], seed: int) -> list[Fields]:
        random = torch.Generator().manual_seed(seed)
        widths = max(prompt for prompt, _ in lengths), max(response for _, response in lengths)
        return [self._row(text, row, widths, random) for text, row in zip(texts, lengths)]

    def _row(self, tokens: Any, row: Row, widths: Row, random: Any) -> Fields:
        real, (prompt, response) = self.rows[0], row
        before, after = widths[0] - prompt, widths[1] - response

        def padded(key: str, values: Any, left: int, right: int) -> Any:
            values = values.to(real[key].dtype)
            if key in self.jagged:
                return values
            zeros = [values.new_zeros((size, *values.shape[1:])) for size in (left, right)]
            return torch.cat([zeros[0], values, zeros[1]])

        made: Fields = {}
        for key, value in real.items():
            if not torch.is_tensor(value) or value.dim() == 0:
                if key != IMAGES:
                    made[key] = value
            elif key == "input_ids":
                made[key] = tokens
            elif key == "position_ids":  # a vision model has one row of them for each axis
                made[key] = torch.arange(sum(row)).expand(*value.shape[:-1], -1).contiguous()
            elif key == "prompts":
                made[key] = padded(key, tokens[:prompt], before, 0)
            elif key == "responses":
                made[key] = padded(key, tokens[prompt:], 0, after)
            elif key == "attention_mask":
                made[key] = padded(key, torch.ones(sum(row)), before, after)
            elif key in self.jagged and len(value) == len(real["input_ids"]):
                made[key] = _cycled(value, sum(row))  # such as a teacher's logits, or routes
            elif len(value) == len(real["responses"]):
                made[key] = padded(key, _for_response(key, value, response, random), 0, after)
            else:
                made[key] = value
        return made


def _for_response(key: str, real: Any, tokens: int, random: Any) -> Any:
    if key in _MASKS:
        return torch.ones(tokens)
    if key in _SIGNED:  # real ones can all be 0, which leaves no gradient to compare
        return torch.randn(tokens, generator=random) + 0.5
    if "log_prob" in key:
        return torch.full((tokens,), _LIKELY_LOG_PROB)
    return _cycled(real, tokens)


def _cycled(values: Any, length: int) -> Any:
    return values[torch.arange(length) % len(values)]
