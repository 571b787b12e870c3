"""Compare the gradients of two updates without keeping a copy of either. Needs no verl."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_BUCKETS = 2**18
_DROPOUT_RATES = ("attention_dropout", "hidden_dropout", "dropout")


def sketch(modules: Iterable[Any]) -> Any:
    """Fold this rank's gradient into a short vector: a count sketch, with a fixed seed.

    It is linear and keeps lengths to about a percent, so two sketches are as far apart as their
    gradients are.
    """
    random = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (2 * _BUCKETS,), generator=random).float() * 2 - 1
    buckets = torch.zeros(2 * _BUCKETS)
    for parameter in (each for module in modules for each in module.parameters()):
        gradient = getattr(parameter, "main_grad", parameter.grad)  # the first is Megatron's
        # Drawn even without a gradient, so that the later parameters keep their places.
        own = torch.Generator().manual_seed(int(torch.randint(2**31, (), generator=random)))
        if gradient is None:
            continue
        if hasattr(gradient, "to_local"):
            gradient = gradient.to_local()
        signs, buckets = signs.to(gradient.device), buckets.to(gradient.device)
        for part in gradient.detach().reshape(-1).split(_BUCKETS):
            sign, place = torch.randint(_BUCKETS, (2,), generator=own).tolist()
            buckets[place : place + len(part)] += part.float() * signs[sign : sign + len(part)]
    return buckets.cpu().double()


def squares(own: Any, other: Any) -> tuple[float, float]:
    """Give the squared lengths of a sketch, and of its distance to another. Ranks' values add."""
    return float(own.square().sum()), float((other - own).square().sum())


@contextmanager
def without_dropout(modules: Iterable[Any]) -> Iterator[None]:
    """Turn dropout off. A seed is not enough, since its masks depend on a micro batch's shape."""
    with ExitStack() as stack:
        for layer in (each for module in modules for each in module.modules()):
            for name in ("p",) if isinstance(layer, torch.nn.Dropout) else _DROPOUT_RATES:
                if isinstance(rate := vars(layer).get(name), float):
                    stack.callback(setattr, layer, name, rate)
                    setattr(layer, name, 0.0)
        yield
