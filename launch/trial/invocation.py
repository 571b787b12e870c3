"""Build the command that runs a script behind the gate, in the site's Python or container."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...protocols.planning.pins import PACKAGE
from ...slurm.site import Site
from ..environment import PAYLOAD, wrap
from ..trainer import Invocation
from .orders import HOOK_ORDERS, TRIAL_ORDERS, TrialOrders

_START = Path(__file__).absolute().with_name("start.py")


def trial_python(site: Site) -> str:
    """Choose the Python that runs the gate. A node's own python3 may be too old for it."""
    return site.python or ("python3" if site.container or site.wrapper else sys.executable)


def trial_invocation(
    site: Site,
    words: Sequence[str],
    folder: Path,
    orders: TrialOrders,
    hook_orders: Mapping[str, Any],
    variables: Mapping[str, str],
    binds: Iterable[Path] = (),
    unset: tuple[str, ...] = (),
) -> Invocation:
    """Wrap `words` in the gate. `orders.binds` are the run's folders, and `binds` its inputs."""
    own = [variables["RLVRAM_SCRATCH"], *orders.binds]
    python = None if site.python else "python3"
    orders = replace(orders, python=python, binds=[str(PAYLOAD), *own])
    both = {TRIAL_ORDERS: json.dumps(asdict(orders)), HOOK_ORDERS: json.dumps(hook_orders)}
    return wrap(
        site,
        [trial_python(site), str(_START), *words],
        cwd=folder,
        variables={**variables, **both},
        binds=[PACKAGE, *map(Path, own), *binds],
        unset=unset,
    )
