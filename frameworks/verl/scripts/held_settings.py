"""Fingerprint the settings that verl gets, leaving out those that differ from run to run."""

import os
import re
import socket
from collections.abc import Mapping
from typing import Any

from ....protocols.hashing import sha256_of_json
from ....protocols.secrets import hidden, is_secret

# These keys say how long a run lasts and where it reports, and a trial replaces them.
_NOT_OF_A_TRIAL = re.compile(
    r"trainer\.(nnodes|n_gpus_per_node|resume_|total_|save_freq|test_freq|val_|logger|name$)|--"
    r"|hydra[./]|(.*[._])?(wandb|swanlab|mlflow|tensorboard|tracking|trace|prometheus)[._]"
)
# Keys that hold a name, a place, a seed, or the size of the machine.
_LABEL_KEY = re.compile(
    r"(?i)(_name|(^|[._])(dir|path|file|folder|root|url|uri|endpoint|host|hostname|node|addr"
    r"|address|ip|port|server|proxy|ifname|id|seed|tag|note|label|comment|description|prefix"
    r"|suffix|date|time|timestamp|cpu|worker|thread|object_store_memory))s?(\.\d+)*$"
)
# Values that are a path or URL, an address, a time, or a text with a serial number in it.
_LABEL_TEXT = re.compile(r"/|\d\.\d+\.\d+\.\d|\d:\d\d|\d\d[-_]\d\d|(?<![:\d])\d{4}|[-_]\d{2,}$")
_LONGEST_LABEL = 200  # a chat template is longer
_NUMBER = re.compile(r"[-+]?[\d._]+([eE][-+]?\d+)?")
_REMOTE_INPUT = re.compile(r"(data\.(train|val)_files(\.\d+)?|.*model[._]path)=(hdfs|s3|gs)://")


def settings_fingerprint(settings: Mapping[str, Any]) -> str:
    return sha256_of_json(
        {key: repr(each) for key, each in settings.items() if _is_held(key, each)}
    )


def _is_held(key: str, value: Any) -> bool:
    """Whether a change of this setting makes it another campaign."""
    if isinstance(value, list):
        return all(_is_held(key, each) for each in value)
    if value in (None, "") or _NOT_OF_A_TRIAL.match(key):
        return False
    text = str(value)
    if isinstance(value, bool):
        return True
    if is_secret(key, text) or hidden(text) != text:
        return False
    if _REMOTE_INPUT.match(f"{key}={text}"):  # its content cannot be compared
        return True
    if _LABEL_KEY.search(key):
        return False
    if len(text) > _LONGEST_LABEL or (_NUMBER.fullmatch(text) and text.count(".") < 2):
        return True
    # Leave out a value that only names a place, a time or this job.
    host = socket.gethostname().partition(".")[0]
    own = filter(None, [host, os.environ.get("SLURM_JOB_ID")])
    names_this_job = any(re.search(rf"(?<![^\W_]){re.escape(x)}(?![^\W_])", text) for x in own)
    return not (names_this_job or _LABEL_TEXT.search(text))
