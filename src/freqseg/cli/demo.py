"""`freqseg demo`: train, predict and evaluate on generated scans."""

import warnings
from itertools import count
from pathlib import Path

from rich import box
from rich.table import Table

from freqseg.api import predict, train
from freqseg.cli.console import console
from freqseg.cli.training import display_training
from freqseg.data.synthetic import write_sites
from freqseg.errors import FreqsegError, FreqsegWarning
from freqseg.inference.model import load
from freqseg.metrics import METRICS, evaluate

CASES_PER_SITE = 12
DISPLAYED_METRICS = ("dice", "assd", "hd95")


def run_demo(out: Path | None, minutes: float, device: str | None) -> None:
    if out is None:
        candidates = (Path("freqseg-demo" if index == 1 else f"freqseg-demo-{index}") for index in count(1))
        out = next(path for path in candidates if not path.exists())
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FreqsegError(f"{out} is not empty. Choose a new directory with -o.")
    console.print("The data is synthetic: generated organs, seen through simulated scanners.\n")
    (_, source), *target_sites = write_sites(out / "data", CASES_PER_SITE, seed=0).items()
    run = out / "run"
    console.print(f"$ freqseg train {source} -o {run} --minutes {minutes:g}", style="bold")
    with display_training(run) as callback:
        train(source, run, minutes=minutes, device=device, callback=callback)

    model = load(run, device=device)
    titles = [METRICS[metric].format_title("mm") for metric in DISPLAYED_METRICS]
    table = Table("Unseen scanner", *titles, "Flagged", box=box.SIMPLE)
    console.print()
    for name, site in target_sites:
        mask_directory, scores_file = out / "masks" / name, out / "scores" / f"{name}.json"
        console.print(f"$ freqseg predict {run} {site / 'images'} -o {mask_directory}", style="bold")
        with warnings.catch_warnings(action="ignore", category=FreqsegWarning):  # The table counts the flags.
            results = predict(model, site / "images", mask_directory)
        console.print(f"$ freqseg evaluate {mask_directory} {site / 'labels'} -o {scores_file}", style="bold")
        scores = evaluate(mask_directory, site / "labels")
        scores.save(scores_file)
        flagged_count = sum(result.trust.flagged for result in results if result.trust)
        means = [METRICS[metric].format_value(getattr(scores.mean, metric)) for metric in DISPLAYED_METRICS]
        table.add_row(name, *means, f"{flagged_count} of {len(results)}")
    console.print(table)
    console.print("A mask is flagged if its expected Dice is low, or for a fault such as a missing class.")
    console.print("These scores are on synthetic data, and say nothing about real scans.")
