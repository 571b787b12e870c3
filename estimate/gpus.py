"""Common GPUs, by the names that NVML and people give them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ..protocols.errors import Problem
from ..protocols.vendors import vendor_named

MEASURED_CAPACITY_MIB = 40960  # of the A100 behind most measurements, which is the default GPU
_MAKER_WORDS = "nvidia|tesla|geforce|quadro|amd|instinct"
# These say how a GPU is built or mounted, and nothing about the size of its memory.
_FORM_WORDS = "sxm[2-6]?(ac)?|pcie|oam|hbm[23]e?"
_SEVERAL_SIZES = "a800|gh200|v100"
_RARE_SIZES = ("A100 64GB",)  # made for one cluster, so a name with no size does not mean it
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Gpu:
    """One device as a job sees it; for an MI250X, that is one of its two dies."""

    name: str
    capacity_mib: int  # NVML's total
    reserved_mib: int  # NVML's total less CUDA's; drivers differ by about 100 MiB
    vendor: str = "nvidia"


# Each row has a GPU, a pattern for its model in lower case with no punctuation, and the sizes in GB
# that its name may state. A name with no size gets the first row of its model, unless that is one
# of _SEVERAL_SIZES. So a plain A100 is the measured one, which is also the smallest.
_TABLE = (
    (Gpu("A100 40GB", 40960, 492), "a100", "40"),
    (Gpu("A100 80GB", 81920, 870), "a100l?", "80"),
    (Gpu("A100 64GB", 65536, 870), "a100", "64"),
    (Gpu("A800 80GB", 81920, 870), "a800", "80"),
    (Gpu("A800 40GB", 40960, 492), "a800", "40"),
    (Gpu("H100 80GB", 81559, 550), "h100", "80"),
    (Gpu("H100 NVL", 95830, 510), "h100(nvl)?", "94|96"),
    (Gpu("H800", 81559, 550), "h800", "80"),
    (Gpu("H20", 97871, 590), "h20", "96"),
    (Gpu("H20-3e", 143771, 700), "h20(3e)?", "141"),
    (Gpu("H200", 143771, 700), "h200(nvl)?", "141"),
    # NVML names a GH200 after the memory of its CPU: 120 or 480 GB.
    (Gpu("GH200 96GB", 97871, 590), "gh200", "96|120|480"),
    (Gpu("GH200 144GB", 146831, 700), "gh200", "144"),
    (Gpu("B200", 183359, 730), "b200", "180"),
    (Gpu("GB200", 189471, 1060), "gb200", "186"),
    (Gpu("B300", 275040, 1060), "b300", "270|288"),
    (Gpu("GB300", 284208, 1060), "gb300", "279|288"),
    (Gpu("L40", 46068, 700), "l40", "48"),
    (Gpu("L40S", 46068, 610), "l40s", "48"),
    (Gpu("L20", 46068, 610), "l20", "48"),
    (Gpu("L4", 23034, 560), "l4", "24"),
    (Gpu("A10", 23028, 510), "a10", "24"),
    (Gpu("A10G", 23028, 510), "a10g", "24"),
    (Gpu("A30", 24576, 510), "a30", "24"),
    (Gpu("A40", 46068, 660), "a40", "48"),
    (Gpu("RTX A4000", 16376, 300), "(rtx)?a4000", "16"),
    (Gpu("RTX A4500", 20470, 370), "(rtx)?a4500", "20"),
    (Gpu("RTX A5500", 24564, 430), "(rtx)?a5500", "24"),
    (Gpu("RTX A5000", 24564, 430), "(rtx)?a5000", "24"),
    (Gpu("RTX A6000", 49140, 570), "(rtx)?a6000", "48"),
    (Gpu("RTX 5000 Ada", 32760, 530), "(rtx)?5000ada(generation)?", "32"),
    (Gpu("RTX 6000 Ada", 49140, 620), "(rtx)?6000ada(generation)?", "48"),
    (
        Gpu("RTX PRO 6000", 97887, 640),
        "(rtx)?pro6000(blackwell)?(maxq)?((server|workstation)(edition)?)?",
        "96",
    ),
    (Gpu("RTX 8000", 46080, 680), "rtx8000", "48"),
    (Gpu("RTX Titan", 24576, 450), "titanrtx|rtxtitan", "24"),
    (Gpu("RTX 2080 Ti", 11264, 260), "(rtx)?2080ti", "11"),
    (Gpu("RTX 3090", 24576, 450), "(rtx)?3090(ti)?", "24"),
    (Gpu("RTX 4080", 16376, 430), "(rtx)?4080(super)?", "16"),
    (Gpu("RTX 4090", 24564, 480), "(rtx)?4090d?", "24"),
    (Gpu("RTX 4090 48GB", 49140, 620), "(rtx)?4090d?", "48"),
    (Gpu("RTX 5080", 16303, 430), "(rtx)?5080", "16"),
    (Gpu("RTX 5090", 32607, 500), "(rtx)?5090d?", "32"),
    (Gpu("V100 16GB", 16384, 240), "v100", "16"),
    (Gpu("V100 32GB", 32768, 280), "v100[sl]?", "32"),
    (Gpu("T4", 15360, 440), "t4", "16"),
    (Gpu("MI100", 32752, 0, "amd"), "mi100", "32"),
    (Gpu("MI210", 65520, 0, "amd"), "mi210", "64"),
    (Gpu("MI250X", 65520, 0, "amd"), "mi250x(mi250)?", "64"),
    (Gpu("MI250", 65520, 0, "amd"), "mi250", "64"),
    (Gpu("MI300X", 196592, 0, "amd"), "mi300x(hf)?", "192"),
    (Gpu("MI300X VF", 196288, 0, "amd"), "mi300xvf", "192"),
    (Gpu("MI308X", 196592, 0, "amd"), "mi308x", "192"),
    (Gpu("MI325X", 262128, 0, "amd"), "mi325x(vf)?", "256"),
    (Gpu("MI350X", 294896, 0, "amd"), "mi350x(vf)?", "288"),
    (Gpu("MI355X", 294896, 0, "amd"), "mi355x(vf)?", "288"),
)
GPUS = tuple(gpu for gpu, _, _ in _TABLE)


@lru_cache(maxsize=1024)
def find_gpu(name: str) -> Gpu | None:
    """Look up a GPU. Every word of the name must match, so a MIG slice or laptop part is None."""
    if len(name) > _LONGEST_NAME:
        return None
    plain = _plain(name)
    if re.fullmatch(f"({_MAKER_WORDS})*({_SEVERAL_SIZES})({_FORM_WORDS})*", plain):
        return None
    for gpu, model, sizes in _TABLE:
        details = f"{_FORM_WORDS}|({sizes})(g|gb|gib)?"
        if re.fullmatch(f"({_MAKER_WORDS})*({model})({details})*", plain):
            return gpu
    return None


def sizes_of(name: str) -> list[Gpu]:
    """The GPUs that a name is likely to mean, smallest first: an A100 has 40 or 80 GB."""
    words = f"({_MAKER_WORDS})*(?P<model>a100|{_SEVERAL_SIZES})({_FORM_WORDS})*"
    if not (found := re.fullmatch(words, _plain(name[: _LONGEST_NAME + 1]))):
        return [gpu] if (gpu := find_gpu(name)) else []
    family = (gpu for gpu in GPUS if gpu.name.lower().split()[0] == found["model"])
    return smallest_first(gpu for gpu in family if gpu.name not in _RARE_SIZES)


def gpus_with(gigabytes: int) -> list[Gpu]:
    """The GPUs that are sold as having this much memory."""
    return [gpu for gpu, _, sizes in _TABLE if str(gigabytes) == sizes.split("|")[0]]


def smallest_first(gpus: Iterable[Gpu]) -> list[Gpu]:
    return sorted(dict.fromkeys(gpus), key=lambda gpu: gpu.capacity_mib)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def boards_like(name: str) -> list[Gpu]:
    """The GPUs that a short name may stand for: an a100 has 40, 64 or 80 GB."""
    if not (gpu := find_gpu(name)):
        return []
    model = gpu.name.split()[0]
    return [gpu] if model == "RTX" else [each for each in GPUS if each.name.split()[0] == model]


def gpu_asked_for(gpu_type: str | None, constraint: str | None) -> str | None:
    """Pick the most specific GPU name in a Slurm request, or its type if no name is known."""
    is_a_choice = re.search(r"[|\[]", constraint or "")
    features = [] if is_a_choice else re.findall(r"[\w.-]+", constraint or "")
    # A feature may be a GPU's name, or only the size of its memory, as in gpu80 or 80gb.
    names = [name for name in (gpu_type, *features) if name and find_gpu(name)]
    names = [name for name in names if boards_like(name) == boards_like(names[0])]
    sized = (f"{name}-{each.removeprefix('gpu')}" for name in names for each in features)
    return max([*names, *filter(find_gpu, sized)], key=len, default=gpu_type)


def usual_margin_limit_mib(capacity_mib: int) -> int:
    """The default margin leaves 5% of a GPU free."""
    return capacity_mib * 95 // 100


def vendor_of(name: str | None) -> str:
    known = find_gpu(name or "")
    return known.vendor if known else vendor_named(name)


def unknown_gpu_problem(place: str, name: str) -> Problem:
    fix = (
        "give the total that the GPU reports, as --capacity-mib or device_capacity_mib, or name "
        f"one of {', '.join(gpu.name for gpu in GPUS)}."
    )
    return Problem(place, f"names the GPU {name[:_LONGEST_NAME]!r}, whose memory is unknown.", fix)
