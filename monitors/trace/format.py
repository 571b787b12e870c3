"""The files that the sampler writes."""

TRACE_FILE = "trace.csv"
OBSERVATIONS_FILE = "observations.jsonl"
DEVICE_COLUMNS = ("used_mib", "power_watts", "utilization_percent")


def trace_header(device_count: int) -> str:
    columns = [f"gpu{n}_{name}" for n in range(device_count) for name in DEVICE_COLUMNS]
    return ",".join(["seconds", "host_mib", *columns]) + "\n"


def row_format(device_count: int) -> str:
    return "%.3f,%.0f" + ",%.9g,%.0f,%.0f" * device_count + "\n"
