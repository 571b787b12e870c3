"""`fit` with real verl on a CPU, on a job whose memory depends on its settings.

The model's logits are large, and its responses are far shorter than their cap. So two real steps
say little of the worst case.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

from rlvram.frameworks.verl import cpu
from rlvram.frameworks.verl.scripts.reading import read_command
from rlvram.protocols.planning.load import SHIPPED

from .campaigns import RLVRAM
from .ray_runs import LOOPBACK_ONLY, SCRATCH
from .scripts import write_script, write_script_protocol
from .verl import write_model

WORDS, PROMPT_CAP, RESPONSE_CAP = 32000, 32, 96
WRITE_WEIGHTS = f"""
import sys, torch, transformers
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
    vocab_size={WORDS}, hidden_size=128, intermediate_size=128, num_hidden_layers=2,
    num_attention_heads=2, max_position_embeddings=1024, bos_token_id=1, eos_token_id=1,
))
with torch.no_grad():  # one constant feature makes about every eighth token the last
    model.model.embed_tokens.weight[:, 0] = 0.5
    model.lm_head.weight[:, 0] = 0
    model.lm_head.weight[1, 0] = 1.48
model.save_pretrained(sys.argv[1])
"""
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
# These follow the arguments of `write_script`: 64 sequences a step, in two mini batches.
ARGUMENTS = [
    f"data.max_response_length={RESPONSE_CAP}",
    "data.train_batch_size=16",
    f"{ACTOR}.ppo_mini_batch_size=8",
    f"{ACTOR}.ppo_micro_batch_size=null",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=1",
    f"{ROLLOUT}.n=4",
    f"{ROLLOUT}.max_num_seqs=64",
    f"{ROLLOUT}.max_model_len={PROMPT_CAP + RESPONSE_CAP}",
    "actor_rollout_ref.model.external_lib=verl_worker",
]


def write_wide_model(folder):
    write_model(folder, words=WORDS)
    subprocess.run([cpu.PYTHON, "-c", WRITE_WEIGHTS, folder], check=True)
    return folder


class RealJob:
    """A user's folder with a script. Every run of it has a network with only loopback."""

    def __init__(self, folder, model, *arguments, fault=None, executor="local"):
        self.folder, self.executor, self.arguments = folder, executor, [*ARGUMENTS, *arguments]
        self.values = {"MODEL": model, "DATA": SHIPPED / "sums.parquet"}
        write_script(folder, more=" ".join(self.arguments), **self.values)
        (folder / "modules").mkdir(exist_ok=True)
        for name in ("verl_worker.py", "fake_gpu.py"):
            shutil.copy(Path(__file__).with_name(name), folder / "modules")
        # Ray gives its workers so low a priority that on a busy machine they would time out.
        variables = {"PYTHONPATH": str(folder / "modules"), "RAY_worker_niceness": "0"}
        site = {"scratch_root": str(SCRATCH), "wrapper": LOOPBACK_ONLY, "python": str(cpu.PYTHON)}
        site["environment"] = variables | ({"TEST_FAULT": fault} if fault else {})
        (folder / "site.json").write_text(json.dumps(site))

    def fit(self, *options):
        return self._rlvram("fit", "run.sh", "--device=host", "--out=search", *options)

    def overrides(self):
        """The script's own arguments to verl, without the module that injects faults."""
        launch = read_command(["bash", "run.sh"], self.folder, os.environ).launch
        return [word for word in launch.arguments if "external_lib" not in word]

    def run_pasted(self, found, **keys):
        """Run the script with `fit`'s overrides pasted in, and every response at its cap."""
        write_script(self.folder, more=" ".join(self.arguments + found["overrides"]), **self.values)
        limits = ("device", "device_capacity_mib", "memory_margin_limit_mib")
        row = {"total_training_steps": 2, "force_response_length": True}
        keys |= {key: found[key] for key in limits}
        return self._rlvram(
            "run", write_script_protocol(self.folder, [row], **keys), "--out=pasted"
        )

    def _rlvram(self, *arguments):
        options = f"--executor={self.executor}", "--site=site.json", "--json"
        command = [*RLVRAM, *map(str, arguments), *options]
        done = subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, check=False)
        return json.loads(done.stdout) | {"exit_code": done.returncode}
