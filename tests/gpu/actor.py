"""The update of verl's actor in plain torch: a Qwen2 decoder with LoRA, on random tokens.

As under FSDP's mixed precision, weights rest in fp32 and are cast to bf16 where they are used.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_TEMPERATURE = 1.0
_ROWS_AT_ONCE = 64


def _weight(*shape, trained=False):
    return nn.Parameter(torch.empty(shape).normal_(std=0.02), requires_grad=trained)


class Projection(nn.Module):
    """A frozen linear layer with its adapter."""

    def __init__(self, inputs, outputs, rank, bias=False):
        super().__init__()
        self.weight, self.bias = _weight(outputs, inputs), _weight(outputs) if bias else None
        self.down = _weight(rank, inputs, trained=True)
        self.up = _weight(outputs, rank, trained=True)

    def forward(self, x):
        bias = None if self.bias is None else self.bias.bfloat16()
        adapted = x @ self.down.bfloat16().T @ self.up.bfloat16().T
        return functional.linear(x, self.weight.bfloat16(), bias) + adapted


class Norm(nn.Module):
    """RMS norm, computed in fp32."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size), requires_grad=False)

    def forward(self, x):
        x = x.float()
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return self.weight.bfloat16() * x.bfloat16()


class Layer(nn.Module):
    """Grouped attention and a gated MLP. Rotary positions, which hold little, are left out."""

    def __init__(self, sizes, rank):
        super().__init__()
        hidden, inner = sizes.hidden_size, sizes.intermediate_size
        self.head_size = hidden // sizes.num_attention_heads
        self.group = sizes.num_attention_heads // sizes.num_key_value_heads
        widths = hidden, hidden // self.group, hidden // self.group
        self.qkv = nn.ModuleList(Projection(hidden, width, rank, bias=True) for width in widths)
        self.output = Projection(hidden, hidden, rank)
        self.gate, self.up = Projection(hidden, inner, rank), Projection(hidden, inner, rank)
        self.down = Projection(inner, hidden, rank)
        self.attention_norm, self.mlp_norm = Norm(hidden), Norm(hidden)

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = (p(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for p in self.qkv)
        k, v = (each.repeat_interleave(self.group, dim=1) for each in (k, v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class LogProbabilities(torch.autograd.Function):
    """Like flash-attn's cross entropy: no fp32 copy of the logits, and their gradient in place."""

    @staticmethod
    def forward(context, logits, labels):
        context.save_for_backward(logits, labels)
        chunks = zip(logits.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True)
        losses = [functional.cross_entropy(x.float(), y, reduction="none") for x, y in chunks]
        return -torch.cat(losses)

    @staticmethod
    def backward(context, gradient):
        logits, labels = (saved.detach() for saved in context.saved_tensors)
        chunks = (each.split(_ROWS_AT_ONCE) for each in (logits, labels, gradient))
        for rows, chosen, scale in zip(*chunks, strict=True):
            slope = -rows.float().softmax(-1)
            slope.scatter_add_(1, chosen[:, None], torch.ones_like(scale[:, None]))
            rows.copy_(slope * scale[:, None])
        return logits, None


class Actor(nn.Module):
    """Gives each next token's log-probability, with a tied head. `config` is Hugging Face's."""

    def __init__(self, config, rank):
        super().__init__()
        sizes = SimpleNamespace(**config)
        self.embedding = _weight(sizes.vocab_size, sizes.hidden_size)
        self.layers = nn.ModuleList(Layer(sizes, rank) for _ in range(sizes.num_hidden_layers))
        self.norm = Norm(sizes.hidden_size)

    def forward(self, tokens):
        embedding = self.embedding.bfloat16()
        x = functional.embedding(tokens, embedding)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        logits = (self.norm(x).flatten(0, 1) @ embedding.T).div_(_TEMPERATURE)
        return LogProbabilities.apply(logits, tokens.roll(-1, dims=1).flatten())


def updates(actor, tokens, count):
    """Yields each step's loss. It has two micro batches, so that one runs beside gradients."""
    optimizer = torch.optim.AdamW([p for p in actor.parameters() if p.requires_grad], lr=1e-4)
    for _ in range(count):
        for _ in range(2):
            loss = -actor(tokens).mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()
