"""Find on this machine the release of verl and the model that a script will use."""

from typing import NamedTuple

from ....estimate.metadata.local_models import downloaded, known_model
from ....frameworks.verl.keys import COLUMN_KEYS, MODEL
from ....frameworks.verl.launched import model_config
from ....frameworks.verl.scripts.installed import installed_version
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....protocols.reading.encoding import expand_home
from ....slurm.site import Site


class ModelShape(NamedTuple):
    """What limits the settings of a model. A value that was not found is None."""

    context_tokens: int | None = None
    attention_heads: int | None = None
    key_value_heads: int | None = None
    model_type: str | None = None


def find_model_shape(script: Script, model_id: str | None = None) -> ModelShape:
    """Read the sizes of the script's model, or of `model_id`. It need not be predictable."""
    settings = script_settings(script)
    name = model_id or settings.text(COLUMN_KEYS["model_id"][0]) or ""
    beside = (script.folder if model_id else script.launch_folder or script.folder).absolute()
    config = model_config(beside / expand_home(name)) if name else {}
    if name and not config and (known := known_model(name)):
        config = vars(known)
    elif name and not config and (folder := downloaded(name)):
        config = model_config(folder)

    def size(key: str) -> int | None:
        if (overridden := f"{MODEL}.override_config.{key}") in settings.values:
            return settings.count(overridden)
        value = config.get(key)
        return value if type(value) is int and value > 0 else None

    heads, model_type = size("num_attention_heads"), config.get("model_type")
    return ModelShape(
        size("max_position_embeddings"),
        heads,
        size("num_key_value_heads") or heads,
        model_type if isinstance(model_type, str) else None,
    )


def find_verl_version(script: Script, site: Site) -> str | None:
    """Read the version of the verl that the script would import at this site, if files tell it."""
    if site.container or site.wrapper or site.setup:  # these bring an environment of their own
        return script_settings(script).config.verl_version
    return installed_version(script, site.python)
