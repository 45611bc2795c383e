"""Time freqseg against MONAI or nnU-Net. docs/reference/speed.md describes the method.

python benchmarks/peers --data DIR [--monai-python PYTHON] [--nnunet-python PYTHON] [COMPARISON...]

Each peer runs in its own interpreter. tests/peers/requirements.txt describes an environment for MONAI.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from comparisons import COMPARISONS
from runner import Runner


def format_cells(freqseg_seconds: np.ndarray, peer_seconds: np.ndarray) -> str:
    """Format both median durations, and the median and range of their ratios."""
    min_ratio, ratio, max_ratio = np.percentile(peer_seconds / freqseg_seconds, [0, 50, 100])
    ratio_range = f" ({min_ratio:.1f}–{max_ratio:.1f})" if len(freqseg_seconds) > 1 else ""
    return f"{np.median(freqseg_seconds):.3g} / {np.median(peer_seconds):.3g} | {ratio:.1f}×{ratio_range}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="*", choices=COMPARISONS, help="by default all")
    parser.add_argument("--data", type=Path, required=True, help="contains prostate/ and hippocampus/")
    parser.add_argument("--work", type=Path, help="caches generated scans and models for the next run")
    parser.add_argument("--monai-python", help="an interpreter that has MONAI")
    parser.add_argument("--nnunet-python", help="an interpreter that has nnunetv2")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--repeats", type=int, default=3, help="of each comparison except race")
    options = parser.parse_args()
    names = options.comparisons or list(COMPARISONS)
    interpreters = {"freqseg": sys.executable, "monai": options.monai_python, "nnunet": options.nnunet_python}
    for name in names:
        if not interpreters[library := COMPARISONS[name][1]]:
            parser.error(f"{name} needs --{library}-python")
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return

    print("| path | peer | input | Python: freqseg / peer, s | ratio | command: freqseg / peer, s | ratio |")
    print("|---|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        cache_directory = (options.work or Path(temporary)).resolve()
        runner = Runner(
            options.data.resolve(), cache_directory, Path(temporary), options.device, interpreters
        )
        for name in names:
            (compare, peer), rows = COMPARISONS[name], defaultdict(list)
            for _ in range(1 if name == "race" else options.repeats):
                for title, *timings in compare(runner):
                    rows[title].append(timings)
            for title, timings in rows.items():
                command_cells, python_cells = (format_cells(*seconds) for seconds in np.array(timings).T)
                print(f"| `{name}` | {peer} | {title} | {python_cells} | {command_cells} |", flush=True)


if __name__ == "__main__":
    main()
