"""What a site file tells of the GPU that a job would get."""

from pathlib import Path

from ..estimate.cards import Clue, header_clues, slurm_clues
from ..shell.sbatch_header import Header
from .site import Site, load_site


def site_clues(given: Path | str | None = None) -> list[Clue]:
    """Read the site file that is given, or else the one that RLVRAM_SITE names."""
    return gpu_clues(load_site(given))


def gpu_clues(site: Site) -> list[Clue]:
    source = "the site file"
    return [
        *slurm_clues(source, site.gpu_type, site.constraint, site.partition),
        *header_clues(Header(dict(site.sbatch_options)), source),
    ]
