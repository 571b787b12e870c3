"""Read a script's launch from the current folder, without running it."""

from rlvram.frameworks.verl.scripts.reading import follow_script, launch_of


def read_script(path, environment, arguments=()):
    """The launch of `bash PATH ARGUMENTS` in that environment."""
    return launch_of(path, follow_script(path, environment, arguments), arguments)


def wrappers_of(path, environment):
    """The commands around the script's one start of verl, outermost first."""
    [start] = follow_script(path, environment, ()).starts
    return list(start.call.setting.wrappers)
