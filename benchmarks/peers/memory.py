"""Peak memory for a very large scan, and growth with the number of cases. Needs Linux.

python benchmarks/peers/memory.py [--work DIR] [predict] [growth]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inputs

SPACING = (1.0, 1.0, 1.0)


def measure_command(*arguments: object) -> tuple[float, float, float]:
    """Return a freqseg command's peak resident GiB, its seconds, and the seconds to its first step."""
    start, first_step = time.perf_counter(), None
    process = subprocess.Popen(
        [sys.executable, "-m", "freqseg", *map(str, arguments)], stdout=subprocess.PIPE
    )
    for line in process.stdout:
        if first_step is None and line.startswith(b"step "):
            first_step = time.perf_counter() - start
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 2**20, time.perf_counter() - start, first_step


def measure_prediction(cache_directory: Path, output_directory: Path) -> None:
    """Measure the worst case: a model that keeps the full resolution, and so resamples nothing."""
    print("| classes | input | peak, GiB | seconds |\n|--:|---|--:|--:|")
    large = cache_directory / "large" / "images"
    if not large.exists():  # In a subprocess, as a child's peak RSS starts from its parent's.
        code = f"import inputs; inputs.write_large_scan({str(large)!r}, (512, 512, 700), {SPACING})"
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)
    for class_count, method in ((2, "flatten"), (30, "ct")):
        data = inputs.write_ct(
            cache_directory / f"small-{class_count}", range(4), (64, 64, 64), SPACING, class_count - 1
        )
        run = output_directory / f"run-{class_count}"
        settings = ["--set", f"data.spacing={list(SPACING)}", "--set", f"data.normalise={method!r}"]
        measure_command("train", data, "-o", run, "--steps", 60, *settings)
        peak, seconds, _ = measure_command(
            "predict", run, large, "-o", run / "masks", "--no-report", "--overwrite"
        )
        print(f"| {class_count} | `{method}` | {peak:.2f} | {seconds:.0f} |", flush=True)


def measure_growth(cache_directory: Path, output_directory: Path) -> None:
    print("| cases | peak in training, GiB | seconds to the first step |\n|--:|--:|--:|")
    for case_count in (20, 200):
        data = inputs.write_ct(
            cache_directory / f"cases-{case_count}", range(case_count), (160, 160, 64), SPACING
        )
        settings = ["--set", f"data.spacing={list(SPACING)}"]
        *_, startup_seconds = measure_command(
            "train", data, "-o", output_directory / f"first-{case_count}", "--steps", 1, *settings
        )
        peak, *_ = measure_command(
            "train", data, "-o", output_directory / f"run-{case_count}", "--steps", 300, *settings
        )
        print(f"| {case_count} | {peak:.2f} | {startup_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    checks = {"predict": measure_prediction, "growth": measure_growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--work", type=Path, help="caches generated scans for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.checks:
            checks[name]((options.work or Path(temporary)).resolve(), Path(temporary))
