"""False alarms and errors of the growth forecast, on simulated peaks of one stage.

Usage: python benchmarks/growth.py [SEED [SERIES [GPUS]]]. The thresholds were chosen on seed 0.
Each GPU's peaks are drawn apart. One GPU grows, and the others hold noise near the limit.
"""

import sys
from collections.abc import Callable

import numpy as np

from rlvram.monitors.trace.read import Floats
from rlvram.results.run.trend import GpuPeaks, fit_gpus

Random = np.random.Generator
Shape = Callable[[Random], Floats]

START_MIB, ROOM_MIB = 20_000, 18_000
STEPS = np.arange(1.0, 1001)
STEPS_AHEAD = 8
HIDING_MIB = 16_500  # above the start


def noise(random: Random) -> Floats:
    return random.normal(0, random.choice([0, 20, 100, 300]), len(STEPS))


def drift(random: Random) -> Floats:
    """Noise of which each step keeps 0.7 of the step before."""
    return np.convolve(random.normal(0, 150, len(STEPS)), 0.7 ** np.arange(30))[: len(STEPS)]


def since(random: Random) -> Floats:
    """The steps since one between 10 and 100."""
    return np.maximum(0, STEPS - random.integers(10, 100))


STEADY: dict[str, Shape] = {
    "noise": lambda r: r.normal(0, 200, len(STEPS)),
    "rare long batches": lambda r: r.lognormal(5, 1, len(STEPS)).clip(max=9000),
    "one jump": lambda r: np.where(since(r) > 0, 3000, 0) + noise(r),
    "a rise, then a plateau": lambda r: 400 * np.minimum(STEPS, r.integers(3, 11)) + noise(r),
    "a cache that fills": lambda r: -4000 * np.exp(-STEPS / r.uniform(1, 6)) + noise(r),
    "a cache that keeps its largest batch": lambda r: np.maximum.accumulate(noise(r)),
    "a cache that is emptied": lambda r: 200 * (STEPS % r.integers(3, 11)) + noise(r),
    "lengths that drift": drift,
}
GROWING: dict[str, Shape] = {
    "a steady leak": lambda r: r.uniform(30, 600) * STEPS + noise(r),
    "a leak in blocks of 512 MiB": lambda r: 512 * (r.uniform(30, 600) * STEPS // 512),
    "a leak after a cache fills": lambda r: (
        r.uniform(30, 600) * STEPS - 4000 * np.exp(-STEPS / 3) + noise(r)
    ),
    "a late start": lambda r: r.uniform(100, 1000) * since(r) + noise(r),
    "a leak that speeds up": lambda r: ROOM_MIB * (STEPS / r.uniform(25, 200)) ** 2 + noise(r),
    "a cache under lengthening responses": lambda r: np.maximum.accumulate(
        r.uniform(100, 600) * since(r) + noise(r)
    ),
}


def forecast(rises_mib: list[Floats], steps_done: int) -> int | None:
    peaks_mib = (START_MIB + np.column_stack(rises_mib)[:steps_done]).round()
    return fit_gpus(GpuPeaks(STEPS[:steps_done], peaks_mib), START_MIB + ROOM_MIB).limit_step


def false_alarms(
    shape: Shape, random: Random, series: int, gpus: int, steps: range = range(20, 200)
) -> float:
    """The share of series with a forecast, each read once after one of these steps."""
    runs = ([shape(random) for _ in range(gpus)] for _ in range(series))
    return sum(forecast(run, int(random.choice(steps))) is not None for run in runs) / series


def errors_in_steps(shape: Shape, random: Random, series: int, gpus: int) -> Floats:
    """How late each forecast is, made shortly before the limit. Infinite where there is none."""
    errors = []
    for _ in range(series):
        rises_mib = shape(random)
        run = [rises_mib, *(HIDING_MIB + noise(random) for _ in range(gpus - 1))]
        passes_in = int(np.argmax(rises_mib.round() > ROOM_MIB)) + 1
        errors.append((forecast(run, passes_in - STEPS_AHEAD) or np.inf) - passes_in)
    return np.array(errors)


def main(seed: int = 1, series: int = 500, gpus: int = 1) -> None:
    random = np.random.default_rng(seed)
    for name, shape in STEADY.items():
        print(f"{name}: {false_alarms(shape, random, series, gpus):.1%} false alarms")
    print(f"\n{STEPS_AHEAD} steps before the limit is passed:")
    for name, shape in GROWING.items():
        errors = errors_in_steps(shape, random, series, gpus)
        median, most = np.quantile(np.abs(errors), [0.5, 0.9], method="higher")
        print(
            f"{name}: {np.isinf(errors).mean():.1%} missed; "
            f"off by {median:g} steps in the median, and {most:g} or less in 90%"
        )
    early = false_alarms(STEADY["noise"], random, series, gpus, range(5, 20))
    print(f"\nnoise, read after 5 to 19 steps: {early:.1%} false alarms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
