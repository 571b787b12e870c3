"""Probe the plain-torch actor with the product's own batches, meter and gradient sketch.

python probed_actor.py DEVICE CONFIG_AS_JSON TOKENS SIZE... prints the figures of each micro batch.
"""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from gpu.actor import Actor

from rlvram.launch.payload.rlvram_verl.probing import gradients, peaks, shapes
from rlvram.launch.payload.rlvram_verl.probing.batches import Sample


class ProbedActor:
    """An actor whose first real step is done, so that Adam's state exists."""

    def __init__(self, device, config):
        torch.manual_seed(0)
        with torch.device(device):
            self.actor = Actor(config, rank=8)
        self.device, self.vocabulary = device, config["vocab_size"]
        trained = [each for each in self.actor.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0)
        tokens = torch.randint(self.vocabulary, (80,))
        real = {"input_ids": tokens, "prompts": tokens[:8], "responses": tokens[8:]}
        real["advantages"] = torch.zeros(72)
        self.sample = Sample([real], frozenset(real), {})
        is_gpu = device == "cuda"
        self.meter = peaks.Meter(
            peaks.GpuMemory(torch.cuda, "") if is_gpu else peaks.HostMemory("")
        )
        self.worst_case(1, 8)

    def backward(self, rows, size, as_dr_grpo=False):
        self.optimizer.zero_grad()
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            tokens = _padded([row["input_ids"] for row in part]).to(self.device)
            # The log-probability at each place is that of the next token.
            weights = _padded(
                [torch.cat([torch.zeros(len(r["prompts"]) - 1), r["advantages"]]) for r in part]
            )
            log_probs = self.actor(tokens).view_as(tokens)[:, :-1]
            scale = max(len(row["responses"]) for row in part) if as_dr_grpo else 1
            (-(log_probs * weights.to(self.device)).sum() / scale).backward()

    def worst_case(self, size, tokens):
        split, cap = shapes.Split(dynamic=False, size=size), (4, tokens - 4)
        shape = shapes.worst_case(split, shapes.Layout(), cap, 64, shortest_prompt=4)
        self.meter.start()
        self.backward(self.sample.random(shape.rows, self.vocabulary, seed=0), size)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return peaks.fullest([self.meter.stop()])

    def gradient(self, shape, as_dr_grpo):
        """Give the sketch of a split's gradient, and the gradient itself."""
        self.backward(self.sample.shortened(shape.rows, seed=0), shape.split.size, as_dr_grpo)
        whole = [each.grad.flatten() for each in self.actor.parameters() if each.requires_grad]
        return gradients.sketch([self.actor]), torch.cat(whole).cpu().double()

    def differences(self, as_dr_grpo):
        """Compare micro batches of 1 and 8: by their sketches, and by their whole gradients."""
        pair = shapes.uneven(shapes.Split(False, 1), shapes.Split(False, 8), shapes.Layout(), 1000)
        found = zip(*(self.gradient(shape, as_dr_grpo) for shape in pair), strict=True)
        squares = [gradients.squares(*each) for each in found]
        return [(distance / length) ** 0.5 for length, distance in squares]


def _padded(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


if __name__ == "__main__":
    device, config, tokens, *sizes = sys.argv[1:]
    probed = ProbedActor(device, json.loads(config))
    figures = {"peaks": [probed.worst_case(int(size), int(tokens)) for size in sizes]}
    figures |= {"same": probed.differences(False), "dr_grpo": probed.differences(True)}
    print(json.dumps(figures))
