"""The console output of `freqseg predict`: one line per new scan, then a summary."""

import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NoReturn

import typer

from freqseg.cli.console import console, print_warning
from freqseg.inference.files import OutputOptions, predict_files
from freqseg.inference.messages import list_messages
from freqseg.inference.model import load_model
from freqseg.inference.output_directory import REPORT_FILE, TRUST_FILE, VOLUMES_FILE
from freqseg.inference.results import PredictionResult
from freqseg.io.files import escape_surrogates
from freqseg.io.names import format_names
from freqseg.io.scan_discovery import NoScansError

EXIT_NO_SCANS, EXIT_FAILED_SCANS = 3, 4


def run_prediction(
    runs: Sequence[Path],
    inputs: Sequence[Path],
    output_directory: Path,
    device: str | None,
    options: OutputOptions,
    report: bool,
) -> None:
    model = load_model(*runs, device=device)
    for warning in model.warnings:
        print_warning(warning)
    scan_numbers = count(1)

    def print_result(result: PredictionResult, scan_count: int) -> None:
        line = f"[{next(scan_numbers)}/{scan_count}] {result.mask or f'{result.name} failed'}"
        trust = None if result.skipped else result.trust
        if trust:
            estimate = "" if trust.expected_dice is None else f"expected Dice {trust.expected_dice:.2f}, "
            line += f"  {estimate}shift {trust.shift:.1f}, confidence {trust.confidence:.2f}"
            line += "  CHECK" * trust.flagged
        if not result.skipped:
            console.print(line)
        for message in list_messages(result.warnings, trust):
            if trust and message in trust.reasons:  # Unlike a warning, a reason is repeated for each scan.
                console.print(f"  {message}", style="yellow")
            else:
                print_warning(f"  {message}")

    page = None
    if report:
        from freqseg.reports.batch_page import BatchPage

        page = BatchPage()
    try:
        results = predict_files(model, inputs, output_directory, options, page, print_result, print_warning)
    except NoScansError as error:
        _exit_with_error(str(error), EXIT_NO_SCANS)
    _print_summary(results, output_directory)
    if errors := [result.error for result in results if result.error]:
        heading = f"{len(errors)} of {len(results)} scans failed:"
        _exit_with_error("\n- ".join([heading, *errors]), EXIT_FAILED_SCANS)


def _print_summary(results: Sequence[PredictionResult], output_directory: Path) -> None:
    written = [result for result in results if result.mask and not (result.kept or result.skipped)]
    console.print(f"Wrote {len(written)} of {len(results)} masks to {output_directory}.")
    if flagged_count := sum(bool(result.trust and result.trust.flagged) for result in written):
        print_warning(f"Check {flagged_count} of them before use.")
    if skipped_count := sum(result.skipped for result in results):
        console.print(f"Skipped {skipped_count} finished scan(s).")
    if kept_names := [result.name for result in results if result.kept]:
        console.print(f"Kept the edited files of {len(kept_names)} scan(s): {format_names(kept_names, 20)}.")
    descriptions = {TRUST_FILE: "Worklist, worst first", VOLUMES_FILE: "Volumes", REPORT_FILE: "Report"}
    for file, description in descriptions.items():
        if (output_directory / file).is_file():
            console.print(f"{description}: {output_directory / file}")


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"Error: {escape_surrogates(message)}", file=sys.stderr)
    raise typer.Exit(status)
