"""Tables of configurations as spreadsheets save them."""

import re

import pytest
from protocol_files import ENCODINGS, plan_of, refusal

from rlvram.protocols.configuration import Configuration
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.configuration_rows import build_configurations, table_rows
from rlvram.protocols.planning.load import SHIPPED
from rlvram.protocols.reading.field_types import parse_integer, parse_number

HEADER = "configuration_id,gpu_count,vllm_gpu_memory_utilization,parameter_offload,workload_name\n"
ROWS = "a,2,0.6,True,Café sums\nb,4,0.75,False,Café sums\n"
CLEAN = HEADER + ROWS
LAYOUTS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("0.", "0,"),
    "quoted decimal commas": re.sub(r"0\.(\d+)", r'"0,\1"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "a separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "stray spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "invisible characters": CLEAN.replace("b,4", "\ufeffb,\u200b4\xa0"),
    "capital flags": CLEAN.replace("True", "TRUE").replace("False", "FALSE"),
    "flags as numbers": CLEAN.replace("True", "1.0").replace("False", "0"),
    "whole numbers with a point": CLEAN.replace(",2,", ",2.0,"),
    "percentages": CLEAN.replace("0.6", "60%").replace("0.75", "75 %"),
    "headings": HEADER.replace("_", " ").title() + ROWS,
    "title rows": "Memory study, March\n,,,,\n" + CLEAN,
    "empty rows": HEADER + ",,,,\n" + ROWS + ",,,,\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "an index column": "," + HEADER + "0," + ROWS.replace("\nb", "\n1,b"),
    "a comment": HEADER + "# ask about these\n" + ROWS,
    "two tables joined": CLEAN.replace("\nb", "\n" + HEADER + "b"),
    "a line break in a description": CLEAN.replace("Café sums", '"Café\nsums"'),
    "a no-break space in a description": CLEAN.replace(" sums", "\xa0sums"),
}


def read(folder, content):
    path = folder / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = build_configurations(table_rows(path, ["gpu_count", "parameter_offload"]))
    return [tuple(getattr(row, key) for key in HEADER.strip().split(",")) for row in rows]


@pytest.mark.parametrize("form", [*LAYOUTS, *ENCODINGS])
def test_a_table_reads_like_the_clean_one(tmp_path, form):
    saved = LAYOUTS.get(form) or ENCODINGS[form](CLEAN)
    assert read(tmp_path, saved) == [
        ("a", 2, 0.6, True, "Café sums"),
        ("b", 4, 0.75, False, "Café sums"),
    ]


BROKEN = {
    "line 2, gpu_count: is blank": CLEAN.replace(",2,", ",,"),
    "line 3, parameter_offload: is blank": CLEAN.replace("False", " "),
    "line 2, gpu_count: is 'n/a'": CLEAN.replace(",2,", ",n/a,"),
    "should be a whole number": CLEAN.replace(",2,", ",2.5,"),
    "should be true or false": CLEAN.replace("True", "maybe"),
    "line 2: has more cells than the header": CLEAN.replace("0.6", "0,6"),
    "duplicate column 'gpu_count'": CLEAN.replace("workload_name", "GPU count"),
    "configuration a: is a duplicate": CLEAN.replace("\nb", "\na"),
    "rename 'gpu_cuont' to 'gpu_count'": CLEAN.replace("gpu_count", "gpu_cuont"),
    "did you mean 'vllm_gpu_memory_utilization'": CLEAN.replace("ization", "isation"),
    "check its quotes": CLEAN.replace("Café", '"Café', 1),
    "a header but no rows": HEADER,
    "no header row": ROWS,
    "is a workbook": b"PK\x03\x04\x14\x00",
    "not text in a known encoding": b"\x7fELF\x00\x81",
    "limit of 100,000 rows": "gpu_count,parameter_offload\n" + "1,0\n" * 100_001,
    "more than the limit": HEADER + "\n" * 3_000_000,
}


@pytest.mark.parametrize("words", BROKEN)
def test_a_broken_table_gets_its_cause(tmp_path, words):
    assert words in refusal(read, tmp_path, BROKEN[words])


def test_blank_and_wrong_cells_come_all_at_once(tmp_path):
    problems = refusal(read, tmp_path, CLEAN.replace(",2,", ",,").replace("0.75", "high"))
    assert re.findall(r"line \d, \w+", problems) == [
        "line 2, gpu_count",
        "line 3, vllm_gpu_memory_utilization",
    ]


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_integer, "38,912"), (parse_integer, "1.024"), (parse_number, "1,500")],
)
def test_a_number_that_reads_two_ways_is_not_guessed(parse, text):
    with pytest.raises(ValueError, match="thousands or a decimal"):
        parse(text)


def test_a_column_of_notes_does_not_split_a_pair(tmp_path):
    header, first, second = (SHIPPED / "targets.csv").read_text().splitlines()[:3]
    (tmp_path / "my tables").mkdir()
    (tmp_path / "my tables/rows.csv").write_text(f"{header},notes\n{first},new\n{second},old\n")
    plan = plan_of(tmp_path, model=None, configurations="my tables\\rows.csv")
    assert plan.pair_count == 3
    assert plan.warnings == ["The verl trainer does not use notes."]


@pytest.mark.parametrize(
    ("column", "value", "advice"),
    [
        ("param_offload", "true", "use the column parameter_offload"),
        ("actor_rollout_ref.rollout.n", "16", "use the column rollout_n"),
        ("enable_gradient_checkpointing", "false", "verl_overrides"),
        ("+trainer.anything", "1", "verl_overrides"),
        ("judge_api_key", "4f9a8c7e6d5b", "pass it in a variable"),
    ],
)
def test_a_column_that_is_no_mere_note_is_refused(tmp_path, column, value, advice):
    header, first, second = (SHIPPED / "targets.csv").read_text().splitlines()[:3]
    (tmp_path / "rows.csv").write_text(f"{header},{column}\n{first},{value}\n{second},{value}\n")
    assert advice in refusal(plan_of, tmp_path, model=None, configurations="rows.csv")


def test_a_table_for_verl_must_state_every_setting_that_decides_memory(tmp_path):
    (tmp_path / "rows.csv").write_text(CLEAN)
    problems = refusal(plan_of, tmp_path, configurations="rows.csv")
    assert "no column 'actor_micro_batch'" in problems
    assert "no column 'max_response_length'" in problems


@pytest.mark.parametrize("cell", ["3", "0", "0.5", "TRUE", "math", "Full", "0.9.1", "", None, 1.0])
def test_a_row_reads_the_same_after_a_row_that_differs_in_one_cell(cell):
    def outcome(*rows):
        try:
            last = build_configurations([("a table", row) for row in rows])[-1]
        except InputError as error:
            return error.problems
        return last.model_dump(), last.model_fields_set

    plain = {"configuration_id": "a", "gpu_count": "2"}
    for column, usual in Configuration(**plain, own=1).model_dump().items():
        first = plain | {column: "1" if usual is None else str(usual)}
        second = first | {"configuration_id": "b", column: cell}
        if not isinstance(outcome(first), list):
            assert outcome(first, second) == outcome(second), column
