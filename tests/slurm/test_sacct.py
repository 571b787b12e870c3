"""Read sacct, whatever it prints."""

from hypothesis import given
from hypothesis import strategies as st

from rlvram.slurm.sacct import parse_sacct

GPUS = "billing=64,cpu=64,gres/gpu:a100=4,gres/gpu=4,mem=384G,node=1"
CELLS = st.one_of(st.text(max_size=8), st.sampled_from(["1_0", "7", "None", "²", "9" * 5000, GPUS]))


def test_the_forms_that_slurm_prints():
    rows = [
        f"1_0|COMPLETED|100|130|55|{GPUS}",
        "1_1|CANCELLED by 0|100|None|0|",
        "1_2|CANCELLED by 0|100|140|0|",
        "14_[0-8%1]|PENDING|100|Unknown|0|",
        "sacct: error: slurmdbd: Connection refused",
    ]
    assert [tuple(job.values()) for job in parse_sacct("\n".join(rows))] == [
        ("1_0", "COMPLETED", 4, 100, 130, 55),
        ("1_1", "CANCELLED", None, 100, None, 0),
        ("1_2", "CANCELLED", None, 100, None, 0),
    ]


@given(st.lists(st.lists(CELLS, min_size=5, max_size=7).map("|".join)).map("\n".join))
def test_any_text_gives_only_jobs_that_it_names_with_no_negative_time(text):
    for job in parse_sacct(text):
        assert f"{job['job_id']}|" in text
        assert (job["elapsed_seconds"] or 0) >= 0
