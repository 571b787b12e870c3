"""The files that the sampler writes."""

from ...protocols.vocabulary import Word

TRACE_FILE = "trace.csv"
OBSERVATIONS_FILE = "observations.jsonl"
DEVICE_COLUMNS = ("used_mib", "power_watts", "utilization_percent")
RESTARTED = "The sampler was lost and started again"  # in the exit record's `sampler_error`


class Finding(Word):
    """What the sampler notes in the observations file."""

    ERROR = "error"  # a reading failed
    FOREIGN = "foreign"  # someone else's process is on a GPU of the run
    UNLISTED = "unlisted"  # memory could be read, but the list of processes did not come
    UNATTRIBUTED = "unattributed"  # the driver does not tell whose the memory is
    RESIDENT = "resident"  # a display or a server holds a little of a GPU of the run
    STRAY = "stray"  # the run is on a GPU of the allocation that it was not given


def trace_header(device_count: int) -> str:
    columns = [f"gpu{n}_{name}" for n in range(device_count) for name in DEVICE_COLUMNS]
    return ",".join(["seconds", "host_mib", *columns]) + "\n"


def row_format(device_count: int) -> str:
    return "%.3f,%.0f" + ",%.9g,%.0f,%.0f" * device_count + "\n"
