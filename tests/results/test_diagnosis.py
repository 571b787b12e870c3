import csv
import gzip
import json
import random
import re
import subprocess
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import pytest
from click.testing import CliRunner

from rlvram.cli.main import rlvram
from rlvram.results.logs.classify import meaning_of
from rlvram.results.logs.decoding import log_chunks
from rlvram.results.logs.rules import RULES
from rlvram.results.logs.scanner import WENT_ON, LogScanner, scan

LOGS = Path(__file__).parents[1] / "data" / "logs"
OOM = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
ADVICE_LINE = re.compile(rb"(?m)^(\+\+\+|!!!) (.*)\n")
ORDINARY = b"".join(
    (LOGS / f"ok_{name}.log").read_bytes()
    for name in ("help_text", "allocator_retry", "generated_sample", "ray_disk_warning")
)


class Case(NamedTuple):
    name: str
    log: bytes
    exit_code: int | None
    kind: str
    stage: str | None = None
    advice: tuple[tuple[str, str], ...] = ()  # "+++" or "!!!", and a pattern


def whole_logs(folder):
    for row in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        log = (folder / row["file"]).read_bytes()
        signs = (("+++", row.get("advice_matches")), ("!!!", row.get("advice_avoids")))
        patterns = tuple((sign, pattern) for sign, pattern in signs if pattern)
        yield Case(row["file"], log, code_of(row["exit_code"]), row["kind"], advice=patterns)


def code_of(text):
    return None if text in ("", "no code") else int(text)


def short_logs(file):
    for part in (LOGS / file).read_bytes().split(b"=== ")[1:]:
        header, log = part.split(b"\n", 1)
        name, exit_code, *expected = header.decode().split(", ")
        patterns = tuple((m[1].decode(), m[2].decode()) for m in ADVICE_LINE.finditer(log))
        yield Case(name, ADVICE_LINE.sub(b"", log), code_of(exit_code), *expected, advice=patterns)


WHOLE = list(whole_logs(LOGS))
CASES = [
    *(*WHOLE, *whole_logs(LOGS / "field"), *whole_logs(LOGS / "advice")),
    *(*short_logs("cases.txt"), *short_logs("advice.txt"), *short_logs("causes.txt")),
    *short_logs("reports.txt"),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def scanned(*chunks):
    scanner = LogScanner()
    for chunk in chunks:
        scanner.feed(chunk)
    return scanner


def wrapped(log, before, after=b""):
    return b"".join(before + line + after + b"\n" for line in log.splitlines())


def kept(scanner):
    return "".join(f"{line}\n" for line in scanner.kept_lines()).encode()


@each(CASES)
def test_kind_and_stage_hold_however_the_log_was_captured(case):
    variants = {
        "plain": case.log,
        "no final newline": case.log.rstrip(),
        "colours": wrapped(case.log, b"\x1b[1;31m", b"\x1b[0m"),
        "coloured words": re.sub(rb"(\w+Error)", b"\x1b[35m\\1\x1b[0m", case.log),
        "ray": wrapped(case.log, b"\x1b[36m(Actor pid=12, ip=192.0.2.1)\x1b[0m ", b" [repeated 2x]")
        if case in WHOLE
        else re.sub(rb"(?m)^(?!\()", b"(Actor pid=12) ", case.log),
        "crlf": case.log.replace(b"\n", b"\r\n"),
        "invalid bytes": b"\xff\xfe\x00\x80\n" + wrapped(case.log, b"\xff\x00", b"\xc3"),
    }
    for name, log in variants.items():
        found = scanned(log).diagnosis(case.exit_code)
        assert found.kind == case.kind, name
        assert case.stage in (None, found.stage), name
        assert found.evidence or found.kind in ("none", "unknown") or case.exit_code == 124


@each([case for case in CASES if case.advice])
def test_advice_says_what_helps_and_not_what_cannot(case):
    scanner = scanned(case.log)
    text = scanner.diagnosis(case.exit_code).advice
    assert scanned(kept(scanner)).diagnosis(case.exit_code).advice == text
    for sign, pattern in case.advice:
        assert bool(re.search(pattern, text)) == (sign == "+++"), pattern


@each(WHOLE)
def test_kind_holds_inside_ordinary_output_and_without_an_exit_code(case):
    padded = scanned(ORDINARY * 200, case.log, ORDINARY * 200)
    assert padded.diagnosis(case.exit_code).kind == case.kind
    assert scanned(ORDINARY, kept(padded), ORDINARY).diagnosis(case.exit_code).kind == case.kind
    assert scan(log_chunks(LOGS / case.name)).diagnosis().kind == case.kind


@each([case for case in CASES if case.name.startswith("ok_")])
def test_good_output_is_never_fatal_and_explains_no_failure(case):
    scanner = scanned(case.log)
    assert scanner.fatal_count == 0
    assert [scanner.diagnosis(code).kind for code in (1, 137, -9)] == ["unknown"] * 3


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize("signal", ["KILL", "SEGV", "ABRT", "BUS", "ILL", "FPE"])
def test_a_shells_report_of_a_dead_child_is_a_failure_unless_a_step_follows(shell, signal):
    script = f"ulimit -c 0; true | sh -c 'kill -{signal} $$'; sh -c 'kill -{signal} $$'; echo done"
    run = subprocess.run([shell, "-c", script], capture_output=True, check=True, env={})
    step, finish = b"step:1 - actor/entropy:0.3\n", b"{'train_runtime': 5}\n"
    reports = [line for line in run.stderr.splitlines(keepends=True) if b" Done " not in line]
    assert len(reports) == 2
    for report in reports:
        for before in (b"", step, finish):
            assert scanned(before, report, run.stdout).diagnosis(0).kind == "unknown"
        assert scanned(report, step).diagnosis(0).kind == "none"


@pytest.mark.parametrize(
    "line",
    [
        b"run.sh: line 9: 71 Killed                  CUDA_VISIBLE_DEVICES=0 trl vllm-serve",
        b"run.sh: line 9: 71 Killed                  python3 tools/reward_server.py",
        b"run.sh: line 9: 71 Killed                  nvidia-smi -l 1",
        b"(RewardLoopWorker pid=4) /bin/sh: line 1: 71 Killed                  python answer.py",
        b"Aborted 3 requests",
        "│ Error: CUDA out of memory. │".encode(),
    ],
)
def test_a_killed_helper_and_a_table_of_completions_are_no_failure(line):
    assert scanned(b"{'loss': 0.1}\n", line).diagnosis(0).kind == "none"


@pytest.mark.parametrize("script", [b"/home/server1/train.py", b"grpo_server_mode.py"])
def test_a_killed_trainer_is_not_taken_for_a_server(script):
    report = b"run.sh: line 4: 71 Killed                  python " + script
    assert scanned(b"{'loss': 0.1}\n", report).diagnosis(0).kind == "unknown"


@pytest.mark.parametrize(
    "postscript",
    [
        b"wandb: View run a\n",
        b"[rank0]:[W501 09:41:55 a.cpp:6] Warning: destroy_process_group() was not called\n",
        b"\tsize mismatch for lm_head.weight\n",
    ],
)
def test_a_traceback_ends_the_log_despite_what_python_prints_with_it(postscript):
    log = b'Traceback (most recent call last):\n  File "a.py", line 3, in f\nRuntimeError: In A:\n'
    scanner = scanned(log, postscript)
    assert scanner.diagnosis(0).kind == scanned(kept(scanner)).diagnosis(0).kind == "unknown"
    assert scanned(log, postscript, b"Going on without it\n").diagnosis(0).kind == "none"


UNSCHEDULABLE = b"(autoscaler +6s) Error: No available node types can fulfill resource request {}\n"
TEARDOWN = b"*** SIGTERM received ***\n" + b"(WorkerDict pid=7) @ 0x7f raise\n" * 40


@pytest.mark.parametrize(
    "sign_of_life",
    [
        b"(TaskRunner pid=5) step:1 - actor/entropy:0.3\n",
        b"(WorkerDict pid=7) Qwen2ForCausalLM contains 7.62B parameters\n",
        b"Loading checkpoint shards:  50%|#####     | 2/4 [00:02<00:02]\n",
        b"any output\n" * 11,
        b"+ python3 -m verl.trainer.main_ppo trainer.nnodes=2\n",
        WENT_ON + b"\n",
    ],
)
def test_a_wait_that_the_run_outlived_decides_nothing(sign_of_life):
    assert scanned(UNSCHEDULABLE, TEARDOWN).diagnosis(124).kind == "configuration"
    scanner = scanned(UNSCHEDULABLE, sign_of_life, TEARDOWN)
    kinds = [scanner.diagnosis(code).kind for code in (124, 1, -15, 0, None)]
    assert kinds == ["timeout", "unknown", "unknown", "none", "none"]


@pytest.mark.parametrize(
    ("log", "says"),
    [
        (UNSCHEDULABLE, "does not help.*ray status"),
        (
            b"[rank1]:[E501 09:41:55 a.cpp:6] Watchdog caught collective operation timeout\n",
            "stall",
        ),
        (b"step:1 - actor/entropy:0.3\n", "^Raise the time limit"),
    ],
)
def test_our_own_time_limit_names_the_hang_and_not_the_teardown(log, says):
    died = b"ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing\n"
    found = scanned(log, TEARDOWN, died).diagnosis(-15, timed_out=True)
    assert found.kind == "timeout"
    assert re.search(says, found.advice)


@pytest.mark.parametrize(
    ("gb_at", "leaks"),
    [
        (lambda step: 100 + step / 5 + step % 7, True),
        (lambda step: 100 + step % 7, False),
        (lambda step: 40 if step == 1 else 100, False),
        (lambda step: 100 if step < 300 else 200, False),
        (lambda step: 100 + min(step, 50), False),
    ],
    ids=["steady", "level", "warm-up", "one jump", "levels off"],
)
def test_only_steady_growth_of_host_memory_is_a_leak(gb_at, leaks):
    steps = (b"step:%d - perf/cpu_memory_used_gb:%.1f\n" % (n, gb_at(n)) for n in range(1, 500))
    scanner = scanned(*steps, b"slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n")
    assert ("leak" in scanner.diagnosis(137).advice) == leaks
    assert scanned(kept(scanner)).diagnosis(137) == scanner.diagnosis(137)
    assert len(kept(scanner)) < 1000


def test_a_quoted_exception_shows_no_secret():
    found = scanned(b"KeyError: 'bad option --api-key=abcd1234efgh5678'\n").diagnosis(1)
    assert "bad option" in found.advice
    assert "abcd1234" not in found.advice


def test_every_rule_has_an_example():
    lines = {line for case in CASES for line in case.log.splitlines()}
    used = {meaning.rule for meaning in map(meaning_of, lines) if meaning}
    assert [rule.pattern for rule in RULES if rule not in used] == []


def test_a_gpu_memory_rule_has_advice_of_its_own_exactly_if_it_names_a_stage():
    """Where the log names no stage, the advice is chosen by the trainer's last stage."""
    assert all(bool(r.cause) == bool(r.stage) for r in RULES if r.kind == "gpu_memory")
    scanner = scanned(OOM)
    assert scanner.diagnosis(1, stage="a stage of my own").advice == scanner.diagnosis(1).advice


def test_only_finished_fatal_lines_are_counted():
    scanner = scanned(b"ModuleNotFoundError: No module named 'x'\nKeyError: 1\n", OOM[:-1])
    assert (scanner.fatal_count, scanner.diagnosis(1).kind) == (0, "gpu_memory")
    scanner.feed(b"\n" + ORDINARY + OOM + b"EngineDeadError: EngineCore encountered an issue.\n")
    assert scanner.fatal_count == 3


@pytest.mark.parametrize(
    ("name", "stage", "advice"),
    [
        ("torch_oom_actor_update", "actor_update", "lower actor_micro_batch (actor_rollout_ref."),
        ("torch_oom_weight_sync", "weight_sync", "Lower vllm_gpu_memory_utilization"),
        ("cumem_wake_up", "weight_sync", "Lower vllm_gpu_memory_utilization"),
        ("vllm_startup_free_memory", "initializing", "Lower vllm_gpu_memory_utilization"),
        ("vllm_no_kv_memory", "initializing", "Raise vllm_gpu_memory_utilization"),
        ("checkpoint_write_failed", "checkpoint", "trainer.save_freq"),
    ],
)
def test_advice_names_the_setting_and_the_direction(name, stage, advice):
    found = scan(log_chunks(LOGS / f"{name}.log")).diagnosis(1)
    assert found.stage == stage
    assert advice in found.advice


@pytest.mark.parametrize("seed", range(3))
def test_mangled_logs_read_the_same_in_any_chunks_and_from_their_kept_lines(seed):
    draw = random.Random(seed)
    lines = [line for case in CASES for line in case.log.splitlines(keepends=True)]
    lines += [WENT_ON + b"\n"] * 5
    for _ in range(60):
        log = bytearray().join(draw.choices(lines, k=draw.choice([3, 10, 80])))
        for _ in range(draw.randrange(6)):
            at = draw.randrange(len(log) + 1)
            junk = draw.choice([draw.randbytes(5), b"\r", b"\x1b[", b"x" * 9000, b"(" * 3000])
            log[at : at + draw.randrange(30)] = junk
        log = bytes(log)
        cuts = sorted(draw.choices(range(len(log) + 1), k=20))
        whole = scanned(log)
        pieces = scanned(*(log[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)))
        replayed = scanned(kept(whole))
        assert pieces.fatal_count == whole.fatal_count
        for code in (None, 0, 1, -9):
            assert pieces.diagnosis(code) == whole.diagnosis(code) == replayed.diagnosis(code)


def test_memory_is_bounded_on_an_endless_line_and_on_a_flood_of_errors():
    scanner = scanned(OOM)
    tracemalloc.start()
    for _ in range(32):
        scanner.feed(b"x" * 2**20)
    for pid in range(3000):
        scanner.feed(b'\n(W pid=%d) KeyError: 1\n(W pid=%d) File "a", line 1, in f' % (pid, pid))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * 2**20
    assert len([line for line in scanner.kept_lines() if not line.startswith("[rlvram: ")]) == 3
    assert scanner.diagnosis(1).kind == "gpu_memory"


@pytest.mark.parametrize(
    "content",
    [
        OOM.decode().encode("utf-8-sig"),
        OOM.decode().encode("utf-16"),
        ("\ufeff" + OOM.decode()).encode("utf-16-be"),
        b"\xff\x00junk\n" + b"\0" * 50 + b"\n" + OOM,
        gzip.compress(OOM.decode().encode("utf-16")),
        gzip.compress(ORDINARY * 200) + gzip.compress(OOM),
    ],
    ids=["bom", "utf-16", "utf-16-be", "invalid-bytes", "gzip", "appended-gzip"],
)
def test_command_reads_a_file_or_standard_input_in_any_encoding(content, tmp_path):
    (tmp_path / "log").write_bytes(content)
    for log in (str(tmp_path / "log"), "-"):
        argv = ["diagnose", log, "--exit-code", "1", "--json"]
        found = json.loads(CliRunner().invoke(rlvram, argv, input=content).stdout)
        assert list(found)[:6] == ["kind", "stage", "evidence", "advice", "code", "overrides"]
        assert (found["kind"], found["evidence"]) == ("gpu_memory", [OOM.decode().strip()])


UNREADABLE = {
    "utf-16-le": (OOM.decode().encode("utf-16-le"), "without a byte order mark.*iconv"),
    "utf-16-be": (OOM.decode().encode("utf-16-be"), "without a byte order mark.*iconv"),
    "utf-16-banner": (f"✨ █ {OOM.decode()}".encode("utf-16-le"), "without a byte order mark"),
    "utf-32": (OOM.decode().encode("utf-32"), "UTF-32.*iconv"),
    "utf-32-be": (f"\ufeff{OOM.decode()}".encode("utf-32-be"), "UTF-32.*iconv"),
    "gzipped-twice": (gzip.compress(gzip.compress(ORDINARY + OOM, mtime=0)), "not text.*unpack"),
    "empty": (b"", "is empty"),
    "empty-gzip": (gzip.compress(b""), "is empty"),
    "false-bom": (b"\xff\xfe\x00junk\n" + OOM, "does not look like a log in UTF-16.*tail"),
    "torn-gzip": (gzip.compress(OOM + random.Random(0).randbytes(200))[:-30], "cut off.*zcat"),
}


@pytest.mark.parametrize(("content", "says"), UNREADABLE.values(), ids=UNREADABLE)
def test_command_refuses_what_it_would_misread(content, says, tmp_path):
    (tmp_path / "log").write_bytes(content)
    for log in (str(tmp_path / "log"), "-"):
        refused = CliRunner().invoke(rlvram, ["diagnose", log], input=content)
        assert refused.exit_code == 2
        assert re.search(says, " ".join(refused.stderr.split()))


def test_a_scripts_own_step_line_ends_start_up_but_proves_no_recovery():
    step, wait = b"step 3: {'reward': 1}\n", b"No available node types can fulfill the request\n"
    assert scanned(wait).diagnosis(1).kind == "configuration"
    assert scanned(step + wait).diagnosis(1).kind == "unknown"
    assert scanned(OOM + step + step).diagnosis(0).kind == "gpu_memory"


def test_command_explains_in_words():
    shown = CliRunner().invoke(rlvram, ["diagnose", "-", "--exit-code", "-9"], input=b"")
    assert shown.exit_code == 0
    assert shown.stdout.startswith("kind:   unknown\nadvice: The run was ended by SIGKILL")


@pytest.mark.parametrize("name", ["absent", ".", "damaged.gz", "plain.gz"])
def test_command_refuses_what_it_cannot_read(name, tmp_path):
    (tmp_path / "plain.gz").write_bytes(OOM)
    (tmp_path / "damaged.gz").write_bytes(gzip.compress(OOM)[:10] + b"\xff" * 40)
    refused = CliRunner().invoke(rlvram, ["diagnose", str(tmp_path / name)])
    assert refused.exit_code == 2
    assert "cannot be read" in refused.stderr


def test_the_first_ranks_bug_is_the_cause_of_the_others_lost_connections():
    log = (
        b'[rank1]: Traceback (most recent call last):\n[rank1]:   File "a.py", line 3, in f\n'
        b"[rank1]: KeyError: 'answer'\n[rank0]: Traceback (most recent call last):\n"
        b"[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer\n"
    )
    found = scanned(log).diagnosis(1)
    assert (found.kind, found.evidence[0]) == ("unknown", "[rank1]: KeyError: 'answer'")
