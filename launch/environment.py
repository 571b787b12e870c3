"""Where a trainer runs: in an interpreter, in a container, or behind a wrapper command."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..protocols.errors import InputError, Problem, refuse
from ..protocols.variables import inheritable
from ..protocols.vendors import rivals_of
from ..slurm.site import Site
from .trainer import Invocation

PAYLOAD = Path(__file__).absolute().parent / "payload"
STARTUP = str(PAYLOAD / "startup")
PROBE_TIMEOUT_SECONDS = 300  # a container on a cold shared file system starts slowly

# The variables that frameworks and their libraries read. The payload reports the same ones.
_TRAINER_VARIABLE = re.compile(r"(VERL|VLLM|SGLANG|NCCL|TORCH|PYTORCH|NVTE|CUDA|CUBLAS)\w*")
ALLOCATOR_VARIABLE = re.compile(r"PYTORCH_\w*ALLOC_CONF")
# These differ from shell to shell and change no memory. What they point at has its own fingerprint.
LOCATION_VARIABLE = re.compile(
    r"(PATH|HOME|DIR|ROOT|CACHE|PORT|ADDR|ADDRESS|_IP|HOST|IFNAME|(?i:proxy))$"
    r"|DEBUG|LOGGING|VISIBLE_DEVICES"
)

_ANSWER_PREFIX = "rlvram-answer: "
# An image or a wrapper may set a PYTHONPATH of its own, known only inside it.
_EXTEND_PYTHONPATH = 'export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"; exec "$@"'
_TRACEBACK_FRAMES = re.compile(r"^Traceback .*\n(?: .*\n)*", re.MULTILINE)
_FIND_PROGRAM = f'command -v -- "$0" && found=true || found=false; echo "{_ANSWER_PREFIX}$found"'

_MOST_SCRIPT_BYTES = 2**20
_FILLS_IN_IF_UNSET = re.compile(
    rb"\$\{PYTHONPATH:?[-=](?![\"']*\})|-[zn] +\"?\$\{?PYTHONPATH\b|-v +PYTHONPATH\b"
)
_ADDS_TO_IT = re.compile(rb"\$\{?PYTHONPATH\b")
_ADDS_ONLY_IF_SET = re.compile(rb"\$\{PYTHONPATH:?\+")


def trainer_python(site: Site) -> str:
    return site.python or ("python3" if site.container else sys.executable)


def wrap(
    site: Site,
    argv: Sequence[str],
    *,
    cwd: Path,
    variables: Mapping[str, str],
    binds: Iterable[Path] = (),
    unset: tuple[str, ...] = (),
) -> Invocation:
    """The command that runs `argv` where the site wants it, with `variables` set there.

    A container sees `cwd`, the payload folder and `binds` at their own paths; they must exist when
    it starts. A PYTHONPATH among the variables goes in front of the one already in force.
    """
    outer = list(site.wrapper)
    if container := site.container:
        outer = [container.runtime, "exec", *container.gpu_flags, "--cleanenv"]
        for bind in container.binds:
            outer += ["--bind", bind]
        for path in dict.fromkeys(map(str, [PAYLOAD, cwd, *binds])):
            if re.search(r'[,:"\\]', path):  # --bind would split it; --mount reads CSV
                quoted = path.replace('"', '""')
                outer += ["--mount", f'type=bind,"source={quoted}","destination={quoted}"']
            else:
                outer += ["--bind", path]
        outer += ["--pwd", str(cwd), *container.options, container.image]
    if outer:
        # As arguments, variables pass any cleaning of the environment, and no runtime expands them.
        outer += ["env", *(word for name in rivals_of(variables) for word in ("-u", name))]
        outer += [f"{k}={v}" for k, v in variables.items() if k != "PYTHONPATH"]
        if "PYTHONPATH" in variables:
            outer += ["sh", "-c", _EXTEND_PYTHONPATH, variables["PYTHONPATH"]]
    return Invocation([*outer, *argv], dict(variables), cwd, unset)


def inherited_environment() -> dict[str, str]:
    """This process's variables, without those that its job or an outer run of rlvram added."""
    if (scratch := os.environ.get("RLVRAM_SCRATCH")) and Path(scratch, "gate").is_dir():
        cause = "was started in a trial, whose settings would then not keep verl from your files."
        raise InputError(Problem("rlvram", cause, "let the script start verl directly."))
    environment = inheritable(os.environ)
    # An outer `measure` would load its watch into our trainer, and mark its steps as a real job's.
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    if STARTUP in entries:
        del environment["PYTHONPATH"]
        if rest := os.pathsep.join(entry for entry in entries if entry != STARTUP):
            environment["PYTHONPATH"] = rest
    return environment


def watch_variables(command: Sequence[str]) -> dict[str, str]:
    """The PYTHONPATH with which `measure` follows verl's stages, in whatever the command starts.

    It goes in front of the user's. Empty if their script needs the variable to be unset.
    """
    if inherited_environment().get("PYTHONPATH"):
        return {"PYTHONPATH": STARTUP}
    text = b""
    for word in command:  # a word that names a small file stands for its content
        content = os.fsencode(word)
        with suppress(OSError, ValueError):
            if Path(word).is_file() and Path(word).stat().st_size <= _MOST_SCRIPT_BYTES:
                content = Path(word).read_bytes()
        text += content + b"\n"
    if _FILLS_IN_IF_UNSET.search(text):
        return {}
    # `$PYTHONPATH:more` leaves an empty entry then, which Python takes for the current folder.
    has_empty_entry = _ADDS_TO_IT.search(text) and not _ADDS_ONLY_IF_SET.search(text)
    return {"PYTHONPATH": STARTUP + os.pathsep if has_empty_entry else STARTUP}


def trainer_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that may change a trainer's memory, but for torch's allocator settings."""
    return {
        name: value
        for name, value in environment.items()
        if _TRAINER_VARIABLE.fullmatch(name)
        and not (LOCATION_VARIABLE.search(name) or ALLOCATOR_VARIABLE.fullmatch(name))
    }


def process_environment(site: Site, invocation: Invocation) -> dict[str, str]:
    """The whole environment to start the invocation in. It may hold secrets: never record it."""
    environment = {
        name: value
        for name, value in inherited_environment().items()
        if not any(fnmatchcase(name, pattern) for pattern in invocation.unset)
    }
    own = inheritable(site.environment)
    if site.container:
        # --cleanenv still binds $HOME, where ~/.local would shadow the image's packages.
        inside = {"PYTHONNOUSERSITE": "1", **own}
        # Either runtime may be installed under the other's name.
        for runtime in ("APPTAINER", "SINGULARITY"):
            environment[f"{runtime}_NO_EVAL"] = "1"
            environment |= {f"{runtime}ENV_{k}": v for k, v in inside.items()}
    else:
        environment |= own
    search_path = [invocation.variables.get("PYTHONPATH"), environment.get("PYTHONPATH")]
    environment |= invocation.variables
    for name in rivals_of(invocation.variables):
        environment.pop(name, None)
    if all(search_path):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    return environment


def missing_programs(site: Site) -> list[Problem]:
    """The runtime, image, wrapper or interpreter that the site names and this machine lacks."""
    if site.container:
        place, program = "container.runtime", site.container.runtime
    elif site.wrapper:
        place, program = "wrapper", site.wrapper[0]
    else:
        place, program = "python", trainer_python(site)
    problems = []
    search_path = None if site.container else site.environment.get("PATH")
    if shutil.which(program, path=search_path) is None:
        fix = "correct it, give its full path, or load its module in the site's setup lines."
        problems.append(Problem(f"site file, {place}", f"{program} is no program here.", fix))
    image = site.container.image if site.container else None
    if image and "://" not in image and not Path(image).exists():
        fix = "build or pull the image, or correct the path."
        problems.append(Problem("site file, container.image", f"{image} does not exist.", fix))
    return problems


def environment_name(site: Site, program: str = "") -> str:
    """Name the trainer's environment, for a message about it."""
    program = program or trainer_python(site)
    if site.container:
        return f"{program} in {site.container.image}"
    return f"{program} behind {site.wrapper[0]}" if site.wrapper else program


def ask_payload(site: Site, invocation: Invocation, question: Any, program: str = "") -> Any:
    """Give a payload script a JSON question, and return its JSON answer."""
    place = environment_name(site, program)
    fix = "check python, container and wrapper in the site file."
    try:
        done = subprocess.run(
            [*invocation.argv, json.dumps(question)],
            cwd=invocation.cwd,
            env=process_environment(site, invocation),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_TIMEOUT_SECONDS,
            check=False,
        )
    except OSError as error:
        raise InputError(Problem(place, f"cannot be started: {error.strerror}.", fix)) from None
    except subprocess.TimeoutExpired:
        cause = f"gave no answer in {PROBE_TIMEOUT_SECONDS} s."
        raise InputError(Problem(place, cause, fix)) from None
    if (answer := answer_in(done.stdout)) is not None:
        return answer
    said = _TRACEBACK_FRAMES.sub("", done.stderr).strip() or done.stdout.strip()
    last_words = " | ".join(said.splitlines()[-3:])
    cause = f"exited with {done.returncode} and no answer: {last_words[-500:] or 'no output.'}"
    raise InputError(Problem(place, cause, fix))


def answer_in(output: str) -> Any:
    """Find a payload script's answer among whatever else was printed. None if there is none."""
    answers = [line for line in output.splitlines() if line.startswith(_ANSWER_PREFIX)]
    return json.loads(answers[-1].removeprefix(_ANSWER_PREFIX)) if answers else None


def probe_program(site: Site, program: str, cwd: Path) -> None:
    """Start the site's container or wrapper, and look for the program inside it."""
    invocation = wrap(site, ["sh", "-c", _FIND_PROGRAM, program], cwd=cwd, variables={})
    if not ask_payload(site, invocation, None, program):
        fix = "correct trainer.command, or container or wrapper in the site file."
        raise InputError(Problem(environment_name(site, program), "is no program there.", fix))


def probe_packages(
    site: Site, names: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, str]:
    """Versions of Python and of these modules where the trainer runs, without importing them."""
    refuse(missing_programs(site))
    argv = [trainer_python(site), str(PAYLOAD / "rlvram_probe.py")]
    answer = ask_payload(site, wrap(site, argv, cwd=PAYLOAD, variables={}), [*names, *optional])
    fix = "install {} there, or set python, container or wrapper in the site file."
    refuse(
        Problem(environment_name(site), f"{name} {fault}.", fix.format(name))
        for name, fault in answer["faults"].items()
        if name in names
    )
    return dict(answer["versions"])
