"""`freqseg predict` and `freqseg export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from freqseg.cli.commands.options import Device


def predict(
    run: Annotated[Path, Argument(help="A run directory.")],
    inputs: Annotated[list[Path], Argument(help="Files, directories, DICOM series or a CSV.")],
    output_directory: Annotated[Path, Option("--out", "-o", help="The directory for the masks.")],
    other_runs: Annotated[
        list[Path] | None, Option("--with", help="Another run to average with; repeatable.")
    ] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write class probabilities.")] = False,
    dicom_seg: Annotated[bool, Option("--dicom-seg", help="Also write DICOM SEG for DICOM inputs.")] = False,
    rtstruct: Annotated[bool, Option("--rtstruct", help="Also write RTSTRUCT for DICOM inputs.")] = False,
    segments_path: Annotated[
        Path | None, Option("--segments", help="A TOML file of the classes' names, colours and codes.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Predict again, and replace edited or unknown files.")
    ] = False,
    report: Annotated[bool, Option(help="Write report.html, with the contours on each scan.")] = True,
    device: Device = None,
) -> None:
    """Write a mask for each scan, on the scan's own grid. Finished scans are skipped.

    The exit status is 0 on success, 3 if the inputs hold no scans, 4 if any scan failed, 2 for a usage
    error and 1 for any other error.
    """
    from freqseg.cli.prediction import run_prediction
    from freqseg.inference.files import OutputOptions

    options = OutputOptions(probabilities, dicom_seg, rtstruct, segments_path, overwrite)
    run_prediction([run, *(other_runs or [])], inputs, output_directory, device, options, report)


def collect(
    masks: Annotated[Path, Argument(help="A directory that `predict` wrote.")],
    scans: Annotated[list[Path], Argument(help="Its scans: files, directories, DICOM series or a CSV.")],
    output_path: Annotated[Path, Option("--out", "-o", help="The .csv file to write.")],
) -> None:
    """List the masks that were edited since `predict` wrote them, as a data set for `train`."""
    from freqseg.cli.console import console
    from freqseg.inference.collection import collect
    from freqseg.io.names import format_names

    cases = collect(masks, scans, output_path).cases
    console.print(f"Wrote {output_path}, with {len(cases)} corrected case(s): {format_names(cases, 10)}.")


def export(
    run: Annotated[Path, Argument(help="A run directory.")],
    output_path: Annotated[Path, Option("--out", "-o", help="The .onnx file to write.")],
    network_only: Annotated[
        bool, Option("--network-only", help="Leave out the preprocessing and sliding window.")
    ] = False,
) -> None:
    """Write the model as ONNX, with its preprocessing in the graph."""
    from freqseg.inference.export import export

    export(run, output_path, network_only=network_only)
    typer.echo(f"Wrote {output_path}.")
