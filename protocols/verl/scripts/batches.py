"""verl's batch rules for a script with a row on top."""

from collections.abc import Sequence

from ...configuration import Configuration
from ...errors import InputError, Problem
from ...reading.validation import validate
from ..batch_rules import mini_batch_problems
from ..read_settings import read_launch
from ..settings.own_config import own_config
from .paste import overrides_to_paste
from .reading import Script


def batch_problems(
    row: Configuration, script: Script, overrides: Sequence[str] = (), nodes: int = 1
) -> list[Problem]:
    """verl's batch rules for the script with this row on top. Empty if it cannot be read."""
    if script.unread:
        return []
    arguments = [*script.launch.arguments, *overrides_to_paste(row, script, nodes), *overrides]
    try:
        config, unread = own_config(arguments, script.folder)
        # The model plays no part in these rules, so it need not be readable.
        columns, stack = read_launch(arguments, {"model_id": "any"}, config)
        named = columns | {"configuration_id": row.configuration_id}
        whole = validate(Configuration, named, "script")
    except InputError:
        return []
    if unread:
        return []
    if not (row.max_model_len or row.max_prompt_length or row.max_response_length):
        longest = whole.max_prompt_length + whole.max_response_length
        whole = whole.model_copy(update={"max_model_len": longest})  # the script's own affair
    return mini_batch_problems(whole, stack.mini_batch_size)
