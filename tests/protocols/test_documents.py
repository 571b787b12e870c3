"""JSON and YAML protocols as people save them."""

import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from protocol_files import CAP, ENCODINGS, PROTOCOL, plan_of, plan_of_text, refusal

from rlvram.protocols.configuration import Configuration
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import plan_from_content
from rlvram.protocols.reading.documents import parse_document, read_document
from rlvram.protocols.reading.encoding import decode
from rlvram.protocols.schema import Protocol

STUDY = PROTOCOL | {"scope": "Café, déjà vu"}
TEXTS = {
    "study.json": json.dumps(STUDY, indent=2, ensure_ascii=False) + "\n",
    "study.yaml": yaml.safe_dump(STUDY, allow_unicode=True),
}


def parse(text, name="study.yaml"):
    return parse_document(text.encode(), Path(name))


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("form", ENCODINGS)
def test_any_encoding_reads_like_the_clean_file(tmp_path, name, form):
    saved = plan_of_text(tmp_path / name, ENCODINGS[form](TEXTS[name]))
    assert saved.protocol == Protocol(**STUDY)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["é", "Café", "Müller", "ÉTÉ", "€", "µ", "“x”", "coding cp1252 é"])
def test_a_short_file_keeps_its_one_accent(word, encoding):
    for end in ("", "\n", " \n"):  # an even length can also be read as UTF-16
        assert parse_document(f"a: {word}{end}".encode(encoding), Path("a.yaml")) == {"a": word}


@settings(deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")))
def test_utf_8_is_never_misread(text):
    assert decode(f"a: {text}\n".encode(), "a.yaml") == f"a: {text}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", ["é", "€", "– a\n", "# µ\n", "id;name\nx;José – Núñez\n"])
def test_a_short_or_long_table_reads_to_its_own_text(text, encoding):
    for whole in (text, "a,b\n" * 60_000 + text):
        assert decode(whole.replace("\n", "\r\n").encode(encoding), "a.csv") == whole


@pytest.mark.parametrize("content", [b"a: \x81", "a: 1".encode("utf-16")[:-1], b"a: 1\n\0\0"])
def test_what_is_not_surely_text_is_refused(content):
    assert "save it as UTF-8" in refusal(decode, content, "a.yaml")


@pytest.mark.parametrize("word", ["José", "Čech", "a – b", "Привет", "日本", "😀", "\ufeff"])
@pytest.mark.parametrize("bad_byte", [b"\xe9", b"\xc3", b"\xff"])
def test_utf_8_with_a_bad_byte_is_not_read_as_windows_1252(word, bad_byte):
    assert "save it as UTF-8" in refusal(decode, f"{word}: x".encode() + bad_byte, "a.yaml")


def test_damaged_utf_16_is_not_read_as_other_letters():
    assert "save it as UTF-8" in refusal(decode, "日本語".encode("utf-16") + b"x", "a.yaml")


@pytest.mark.parametrize("text", ["„groß“", "«\xa0café\xa0»", "“CAFÉ”"])
def test_windows_1252_that_is_partly_valid_utf_8_still_reads(text):
    assert decode(text.encode("cp1252"), "a.csv") == text


def test_keys_and_values_may_be_typed_loosely(tmp_path):
    text = """
        Model: " Qwen/Qwen2.5-3B-Instruct "
        Trainer: VERL
        Design: Paired
        Configurations: {GPU Count: [2, "4"], Free-Cache-Engine: TRUE, parameter_offload: no,
                         vllm_gpu_memory_utilization: "0,6"}
        Evaluation Seeds: [1, 2.0, "3"]
        ALLOCATION_GPUS: 4
        device_capacity_mib: 40 960
        memory_margin_limit_mib: 38_912
        accelerator:
        Resource Cap: {Wall Minutes Per Allocation: 60, payload_timeout_seconds: 6e2,
                       maximum_reserved_gpu_hours: 1000000, Requeue: "FALSE"}
    """
    loose, clean = plan_of_text(tmp_path / "study.yml", text), plan_of(tmp_path)
    assert (loose.configurations, loose.claims) == (clean.configurations, clean.claims)
    assert loose.protocol.resource_cap == clean.protocol.resource_cap


@pytest.mark.parametrize("word", ["no", "1.10", "0123", "1:30:00", "2026-01-02", "1234e56"])
def test_yaml_keeps_text_as_it_was_written(tmp_path, word):
    text = TEXTS["study.yaml"] + f"model_revision: {word}\n"
    assert plan_of_text(tmp_path / "study.yaml", text).protocol.model_revision == word


def test_yaml_merges_follow_the_standard():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}\nd: {<<: *b}"
    assert parse(text) == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '{"a": {"b": 1, "b": 2}}', "duplicate key 'b'"),
        ("a.yaml", "a:\n  b: 1\n  b: 2", "duplicate key 'b'"),
        ("a.json", '{"a": 1,\n"b": 2,}', "line 2"),
        ("a.json", "{“a”: 1}", "straight double quotes"),
        ("a.json", '{"a":\xa01}', "no-break spaces"),
        ("a.yaml", "a:\xa01\nb: 2", "no-break spaces"),
        ("a.yaml", "a:\n\tb: 1", "indent with spaces"),
        ("a.json", " \n", "is empty"),
        ("a.json", "[1]", "no keys and values"),
        ("a.json", '{"a": NaN}', "no finite number"),
        ("a.json", '{"a": "\\ud800"}', "broken Unicode"),
        ("a.yaml", "a: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yaml", "a: !!timestamp soon", "not valid YAML"),
        ("a.yaml", "a: !!bool maybe", "true or false"),
        ("a.yaml", "a: !!map b", "not valid YAML"),
        ("a.yaml", "a: {<<: 1}", "no mapping"),
        ("a.yaml", "[a]: 1", "key that is not text"),
    ],
)
def test_a_broken_document_gets_its_cause(name, text, words):
    assert words in refusal(parse, text, name)


def test_a_key_twice_in_different_case_is_a_duplicate(tmp_path):
    assert "duplicate key 'model'" in refusal(plan_of, tmp_path, Model="a/b")
    grid = {"gpu_count": 2, "GPU_COUNT": 4}
    assert "duplicate key" in refusal(plan_of, tmp_path, configurations=grid)


def multiplied(seed, levels):
    lines = (f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 10}]\n" for n in range(levels))
    return f"k0: &k0 {seed}\n" + "".join(lines)


PAST_A_LIMIT = {
    "deep.json": ('{"a":' * 21 + "1" + "}" * 21, "limit of 20 levels"),
    "bottomless.json": ("[" * 100_000, "limit of 20 levels"),
    "bottomless.yaml": ("- " * 100_000, "limit of 20 levels"),
    "circular.yaml": ("a: &a [*a]", "limit of 20 levels|recursive"),
    "many-values.yaml": (multiplied("1", 12), "limit of 1,000,000 values"),
    "much-text.yaml": (multiplied("x" * 10_000, 5), "16 MiB of text"),
    "long.yaml": ("a: " + "x" * 2**20, "1 MiB limit for YAML"),
    "long.json": (" " * (16 * 2**20 + 1), "limit of 16 MiB"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_document_past_a_limit_is_refused(tmp_path, name):
    text, pattern = PAST_A_LIMIT[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=pattern):
        read_document(tmp_path / name)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@settings(max_examples=150)
@given(
    value=VALUES,
    key=st.sampled_from([*Protocol.model_fields, *CAP, *Configuration.model_fields]),
)
def test_any_value_under_any_key_is_planned_or_refused(key, value):
    if key in Protocol.model_fields:
        changes = {key: value}
    elif key in CAP:
        changes = {"resource_cap": CAP | {key: value}}
    else:
        changes = {"configurations": {"gpu_count": [2, 4], key: value}}
    with contextlib.suppress(InputError):
        assert plan_from_content(json.dumps(PROTOCOL | changes).encode(), Path("a.json")).claims
