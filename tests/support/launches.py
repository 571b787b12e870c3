"""Read a script's launch from the current folder, without running it."""

from rlvram.frameworks.verl.scripts.launch import follow_script, launch_of


def read_script(path, environment, arguments=()):
    """The launch of `bash PATH ARGUMENTS` in that environment."""
    return launch_of(path, follow_script(path, environment, arguments), arguments)
