"""`freqseg inspect` and `freqseg report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from freqseg.cli.commands.evaluate import MapOption
from freqseg.cli.commands.options import Device, Figures, Svg


def inspect(
    data: Annotated[list[Path], Argument(help="Data sets, with or without labels: one for each site.")],
    out: Annotated[Path, Option("--out", "-o", help="The page to write.")] = Path("inspect.html"),
    figures: Figures = None,
    svg: Svg = False,
    label_mapping: MapOption = None,
) -> None:
    """Check data sets, and compare their spectra."""
    from freqseg.cli.pages import run_inspection

    run_inspection(data, label_mapping or [], out, figures, svg)


def report(
    directory: Annotated[Path, Argument(help="A run's directory, or a study's.")],
    out: Annotated[
        Path | None, Option("--out", "-o", help="By default report.html in the directory.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(help="A run's training data, if it has moved; repeatable.")
    ] = None,
    figures: Figures = None,
    svg: Svg = False,
    device: Device = None,
) -> None:
    """Write a page on a run, with a stress test, or on a study."""
    from freqseg.cli.pages import run_report

    run_report(directory, out, data, device, figures, svg)
