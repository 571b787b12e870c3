"""The built-in workloads, with the shapes at which RLVRAMBench measured them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """A built-in data set: where it lies, its default settings and its real prompt lengths."""

    folder: str  # under the site's data root; holds train.parquet and test.parquet
    max_prompt_length: int
    max_response_length: int
    max_num_seqs: int
    train_batch_size: int
    logprob_micro_batch: int
    mean_prompt_tokens: int
    longest_prompt_tokens: int


WORKLOADS = {
    "gsm8k": Workload("data/gsm8k", 1024, 2048, 64, 32, 4, 108, 154),
    "math": Workload("data/math", 512, 512, 128, 64, 8, 104, 437),
    "code_standard": Workload("data/codecontests/standard", 640, 1024, 64, 32, 4, 421, 518),
    "longer_prompt_code": Workload("data/codecontests/heavy_tail", 1536, 1024, 64, 32, 4, 720, 772),
}
DEFAULT_WORKLOAD = "gsm8k"


def canonical_workload(workload_id: str) -> str:
    """The standard id of a built-in workload, given in any letter case. Other ids are unchanged."""
    lower = workload_id.lower()
    if lower == "code_heavy_tail":
        return "longer_prompt_code"
    return lower if lower in WORKLOADS else workload_id
