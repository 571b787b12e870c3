"""The keys of verl's real configs. Run this file to write frameworks/verl/release_keys.csv anew."""

import sys
from functools import cache
from pathlib import Path

from omegaconf import OmegaConf

from rlvram.frameworks.verl import release_keys
from rlvram.frameworks.verl.settings.values import flattened

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support.verl import compose_config


@cache
def real_config(version):
    """That release's config as it is written, with its `${...}`."""
    return OmegaConf.to_container(compose_config(version, []))


def real_keys(version):
    return flattened(real_config(version))


def table_text():
    having = {}
    for version in release_keys.LISTED:
        for key in real_keys(version):
            having.setdefault(key, []).append(version)
    rows = (f"{key},{each[0]},{each[-1]}\n" for key, each in sorted(having.items()))
    return "".join(["key,first,last\n", *rows])


if __name__ == "__main__":
    release_keys.TABLE.write_text(table_text())
