"""The console output of `freqseg study`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from freqseg.cli.console import console, print_warning
from freqseg.errors import FreqsegError
from freqseg.runs.settings import parse_assignment
from freqseg.studies.jobs import Job
from freqseg.studies.results import Results
from freqseg.studies.study import Study
from freqseg.studies.tables import format_tables, list_remarks
from freqseg.studies.tabulation import format_stale_notes


def parse_site_paths(assignments: Sequence[str]) -> dict[str, Path]:
    pairs = (_split_assignment("--site", text, "UCL=/data/ucl") for text in assignments)
    return {name: Path(path) for name, path in pairs}


def _split_assignment(option: str, text: str, example: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name.strip() and value.strip()):
        raise FreqsegError(f"{option} takes a name and a value, such as {example}, not {text!r}.")
    return name, value


def print_runs(study: Study) -> None:
    for job in study.plan.jobs:
        state = "failed" if job.error else "to do" if job.unscored_cohorts else "finished"
        steps, minutes = job.settings.get("train.steps"), job.settings.get("train.minutes")
        console.print(
            f"{job.key}  {state:8}  {job.name}  ({f'{steps} steps' if steps else f'{minutes} min'})"
        )
    _print_run_count(study)


def run_study(study: Study, job_count: int, slurm_assignments: Sequence[str]) -> None:
    def print_status(job: Job) -> None:
        if job.error:
            print_warning(f"Failed: {job.name}: {job.error}")
        elif job.unscored_cohorts:
            console.print(f"Locked by another process: {job.name}")
        else:
            console.print(f"Finished: {job.name} ({len(study.unfinished_jobs)} left)")

    for text in slurm_assignments:
        _split_assignment("--slurm", text, "slurm_partition=gpu")
    parameters = dict(map(parse_assignment, slurm_assignments))
    _print_run_count(study)
    results = (
        study.submit(parameters, ended=print_status) if parameters else study.run(job_count, print_status)
    )
    print_results(results, study.tabulator.directory.path)
    if failure_count := sum(bool(job.error) for job in study.plan.jobs):
        sys.exit(
            f"Error: {failure_count} of {len(study.plan.jobs)} runs failed. The same command retries them."
        )


def _print_run_count(study: Study) -> None:
    options = study.tabulator.study
    scale = f", at the scale {options.scale}" if options.scale else ""
    console.print(f"{options.title}{scale}: {len(study.plan.jobs)} runs, {len(study.unfinished_jobs)} to do.")
    for note in format_stale_notes(study.tabulator.find_stale_runs()):
        print_warning(note)


def print_results(results: Results, output_directory: Path) -> None:
    if not console.is_terminal:
        console.width = 250  # A log file needs no wrapped cells.
    for text_table in format_tables(results):
        table = Table(box=box.SIMPLE)
        for index, heading in enumerate(text_table.header):
            is_text = index < text_table.text_column_count
            table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
        for row in text_table.rows:
            table.add_row(*row)
        console.print(f"\n{text_table.title}", style="bold")
        console.print(table)
        console.print(text_table.legend)
    for remark in list_remarks(results):
        print_warning(remark)
    console.print(f"results.json and the tables as Markdown, LaTeX and CSV are in {output_directory}.")
