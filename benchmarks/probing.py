"""`fit` with probes beside `fit --whole-runs`, on one job with real verl, Ray and vLLM on a CPU.

    python3 bootstrap prepare quickstart_verl    # once: it builds verl's environment
    python benchmarks/probing.py [FOLDER]

It takes about 30 minutes on two cores. Each run has a network with only loopback. The job is
that of tests/support/real_fit.py, under the default limit. An answer within 7% of a limit would
take two more start-ups, for other seeds. Given the same FOLDER again, it goes on from its records.
"""

import json
import sys
import tempfile
from pathlib import Path

from common import verdict
from support import fresh_process
from support.real_fit import RealJob, write_wide_model

MOST_STARTUPS, LEAST_PROBES, MOST_TIME_SHARE, PEAK_TOLERANCE = 2, 12, 1 / 3, 0.05


def fitted(job, *options):
    found = job.fit("--max-runs=10", *options)
    (job.folder / "found.json").write_text(json.dumps(found))
    print(
        f"fit {' '.join(options)}: {found['startups']} start-ups, {len(found['probes'])} probes, "
        f"{seconds_of(found):.0f} s. Gain {found['speedup']}, with {found['overrides']}",
        flush=True,
    )
    return found


def seconds_of(found):
    return sum(allocation["seconds"] for allocation in found["allocation_costs"])


def peak_errors(job, model, probes):
    """How far a batch's memory in a probe is from its memory in a fresh process, with no Ray."""
    for stage in ("actor_logprob", "actor_update"):
        ran = [p for p in probes if (p["stage"], p["batch"]) == (stage, "worst_case")]
        probe = max((p for p in ran if p["peak_mib"]), key=lambda p: p["peak_mib"])
        fresh = fresh_process.one_probe(model, job.overrides(), probe)
        growth, fresh_growth = (each["peak_mib"] - each["resting_mib"] for each in (probe, fresh))
        print(
            f"{stage} at {probe['settings']}: the batch adds {growth:,.0f} MiB in a probe, and "
            f"{fresh_growth:,.0f} in a fresh process. The worker's peak is "
            f"{probe['worker_peak_mib']:,.0f} MiB, beside {fresh['worker_peak_mib']:,.0f}",
            flush=True,
        )
        yield abs(growth - fresh_growth) / fresh_growth


def main(folder):
    if not (model := folder / "model").exists():
        write_wide_model(model)
    job = RealJob(folder / "probes", model)
    probed = fitted(job)
    error = max(peak_errors(job, model, probed["probes"]))
    [pasted] = job.run_pasted(probed)["slots"]
    print(f"Pasted, with forced lengths: {pasted['state']} at {pasted['peak_mib']} MiB", flush=True)
    whole = fitted(RealJob(folder / "whole", model), "--whole-runs")
    share = seconds_of(probed) / seconds_of(whole)
    targets = {
        f"{probed['startups']} start-ups, of at most 2": probed["startups"] <= MOST_STARTUPS,
        f"{len(probed['probes'])} probes, of at least 12": len(probed["probes"]) >= LEAST_PROBES,
        f"{share:.2f} of the time of whole runs, of at most a third": share <= MOST_TIME_SHARE,
        f"a peak {error:.1%} from a fresh process's, of at most 5%": error <= PEAK_TOLERANCE,
        "the pasted overrides are within the margin": pasted["state"] == "within_margin",
    }
    for target, held in targets.items():
        print(f"{target}: {verdict(held)}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute()))
