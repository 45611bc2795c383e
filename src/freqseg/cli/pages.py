"""The output of `freqseg inspect` and `freqseg report`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from freqseg.cli.console import console, print_warning
from freqseg.errors import FreqsegError, FreqsegWarning
from freqseg.reports.page import Report, validate_page_path

MAX_PRINTED_NOTES = 10


def run_inspection(
    data: Sequence[Path],
    label_mapping: Sequence[str],
    page_path: Path,
    figure_directory: Path | None,
    svg: bool,
) -> None:
    from freqseg.reports.data_page import inspect

    validate_page_path(page_path)
    with warnings.catch_warnings(action="ignore", category=FreqsegWarning):  # The page lists them all.
        page = inspect(*data, label_mapping=label_mapping)
    _write_page(page, page_path, figure_directory, svg)
    if page.problems:
        raise FreqsegError("\n- ".join(["The data has problems:", *page.problems]))


def run_report(
    directory: Path,
    page_path: Path | None,
    data: Sequence[Path] | None,
    device: str | None,
    figure_directory: Path | None,
    svg: bool,
) -> None:
    from freqseg.reports.directories import report
    from freqseg.reports.run_page import OMISSION_NOTE

    path = page_path or directory / "report.html"
    validate_page_path(path)
    page = report(directory, data=data or None, device=device)
    # Without the data, the figures of the existing page cannot be drawn again.
    if page_path is None and path.exists() and any(note.startswith(OMISSION_NOTE) for note in page.notes):
        path = directory / "report-without-cases.html"
    _write_page(page, path, figure_directory, svg)


def _write_page(page: Report, path: Path, figure_directory: Path | None, svg: bool) -> None:
    console.print("; ".join(f"{name}: {value}" for name, value in page.facts.items()))
    for note in page.notes[:MAX_PRINTED_NOTES]:
        print_warning(note)
    page.save(path)
    console.print(f"Wrote {path}.")
    if figure_directory:
        figure_count = len(page.save_figures(figure_directory, "svg" if svg else "png"))
        console.print(f"Wrote {figure_count} figures to {figure_directory}.")
