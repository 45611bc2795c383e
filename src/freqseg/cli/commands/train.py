"""`freqseg demo` and `freqseg train`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from freqseg.cli.commands.evaluate import MapOption
from freqseg.cli.commands.options import Device

START_TIME = time.monotonic()  # --minutes includes the imports.
EXIT_SECONDS = 0.8  # It also includes the unloading of torch.


def demo(
    out: Annotated[
        Path | None, Option("--out", "-o", help="A new directory. By default freqseg-demo.")
    ] = None,
    minutes: Annotated[float, Option(help="Time for training.")] = 0.75,
    device: Device = None,
) -> None:
    """Run the whole job on generated scans from several simulated scanners."""
    from freqseg.cli.demo import run_demo

    run_demo(out, minutes, device)


def train(
    data: Annotated[list[Path], Argument(help="Directories of labelled scans, or CSV files that list them.")],
    out: Annotated[Path | None, Option("--out", "-o", help="The run directory to write.")] = None,
    minutes: Annotated[
        float | None, Option(help="Wall-clock time of the command. By default 10, or 1 with --from.")
    ] = None,
    steps: Annotated[int | None, Option(help="A number of steps instead: reproducible on a CPU.")] = None,
    recipe: Annotated[str | None, Option(help="A built-in recipe's name, or a TOML file.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A recipe value, such as loss.fourier=1.")
    ] = None,
    label_mapping: MapOption = None,
    base_run: Annotated[
        Path | None,
        Option("--from", metavar="RUN", help="Fine-tune this run's model, which is not modified."),
    ] = None,
    folds: Annotated[
        int | None, Option(help="Cross-validate with this many folds, which share --minutes.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the data and print the plan. Nothing is written.")
    ] = False,
    seed: Annotated[int | None, Option(help="By default 0.")] = None,
    device: Device = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in the directory.")] = False,
    report: Annotated[bool, Option(help="End with a report.html in the run directory.")] = True,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log for TensorBoard.")] = False,
) -> None:
    """Plan and train a model on labelled scans."""
    if out is None and not dry_run:
        raise BadParameter("it is required without --dry-run.", param_hint="'--out' / '-o'")
    from freqseg import api
    from freqseg.cli.training import display_training, preview_training
    from freqseg.runs.custom_parts import CustomParts
    from freqseg.runs.request import TrainingRequest
    from freqseg.runs.settings import parse_assignment

    settings = dict(map(parse_assignment, assignments or []))
    start_time = START_TIME - EXIT_SECONDS
    if out is None or dry_run:
        request = TrainingRequest.from_arguments(
            data,
            CustomParts(),
            recipe,
            settings,
            minutes=minutes,
            steps=steps,
            seed=seed,
            label_mapping=label_mapping,
            start_time=start_time,
            init=base_run,
        )
        preview_training(request, device, folds, out if resume else None)
        return
    with display_training(out) as callback:
        api.train(
            data,
            out,
            minutes=minutes,
            steps=steps,
            recipe=recipe,
            settings=settings,
            init=base_run,
            folds=folds,
            seed=seed,
            label_mapping=label_mapping,
            device=device,
            resume=resume,
            report=report,
            tensorboard=tensorboard,
            callback=callback,
            start_time=start_time,
        )
