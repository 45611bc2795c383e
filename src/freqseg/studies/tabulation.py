"""Updating a study's index and tables, without losing results that they held."""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from filelock import FileLock

from freqseg.errors import FreqsegError
from freqseg.io.records import read_record, write_record
from freqseg.studies.directory import StudyDirectory
from freqseg.studies.index import INDEX_FILE, StudyIndex, TableEntry, has_code_changed, merge_tables
from freqseg.studies.jobs import Plan
from freqseg.studies.results import RESULTS_FILE, Failure, Results, StaleRun
from freqseg.studies.schema import StudyFile
from freqseg.studies.summary import TableSummary
from freqseg.studies.table_files import TABLE_FILES, write_table_files

ARCHIVE_DIRECTORY = "previous"
MAX_NAMED_RUNS = 6  # In a note. results.json lists all.


@dataclass(frozen=True)
class Tabulator:
    """`code` and `table_names` cover the whole study file, whereas `plan` has only the selected tasks."""

    study: StudyFile
    plan: Plan
    directory: StudyDirectory
    code: Mapping[str, str]
    table_names: Collection[str]

    def update_tables(self, *, is_training: bool) -> Results:
        path, lock_file = self.directory.path, self.directory.get_lock_file("tables")
        try:
            is_study = lock_file.parent.exists() or ((path / "scores").is_dir() and (path / "runs").is_dir())
            if any(path.glob("[!.]*")) and not is_study:
                raise FreqsegError(
                    f"{path} contains other files, and no study. Choose a new directory with -o."
                )
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock_file):  # The last writer must have read the latest scores.
                return self._write_tables(is_training)
        except OSError as error:
            raise FreqsegError(
                f"Cannot write in {path}: {error.strerror}. Choose another directory."
            ) from error

    def find_stale_runs(self) -> list[StaleRun]:
        """Return the runs that training would leave out of the tables. Writes nothing."""
        return self._list_stale_runs(self._merge_tables(is_training=True))

    def _merge_tables(self, *, is_training: bool) -> list[TableEntry]:
        index_file = self.directory.path / INDEX_FILE
        return merge_tables(
            read_record(index_file, StudyIndex).tables if index_file.exists() else [],
            self.plan.tables,
            self.directory,
            code=self.code,
            scale=self.study.scale,
            table_names=self.table_names,
            is_training=is_training,
        )

    def _write_tables(self, is_training: bool) -> Results:
        path, study = self.directory.path, self.study
        entries = self._merge_tables(is_training=is_training)
        summaries = [
            TableSummary(entry, self.directory, study.metrics, study.confidence) for entry in entries
        ]
        results, stored = self._collect_results(summaries), None
        with suppress(FreqsegError):  # An unreadable file is archived and replaced.
            stored = read_record(path / RESULTS_FILE, Results)
        if stored and stored.finished and not results.finished and not results.failures:
            note = (
                "No run of the current code and settings is finished, so the tables still show the earlier "
                "runs. Run the study to train new ones."
            )
            notes = [note, *format_stale_notes(results.stale)]
            return stored.model_copy(update={"stale": results.stale, "notes": notes})
        is_unreadable = not stored and (path / RESULTS_FILE).exists()
        if is_unreadable or (stored and _get_tabulated_runs(stored) - _get_tabulated_runs(results)):
            self._archive_tables()
        results.notes += format_stale_notes(results.stale)
        if results.stale and (path / ARCHIVE_DIRECTORY).exists():
            results.notes[-1] += f" Earlier tables are in {ARCHIVE_DIRECTORY}/."
        write_record(path / INDEX_FILE, StudyIndex(tables=entries))
        write_table_files(results, [r for summary in summaries for r in summary.iterate_case_records()], path)
        return results

    def _archive_tables(self) -> None:
        path = self.directory.path
        candidates = (path / ARCHIVE_DIRECTORY / str(number) for number in count(1))
        archive = next(candidate for candidate in candidates if not candidate.exists())
        archive.mkdir(parents=True)
        for name in TABLE_FILES:
            if (path / name).exists():
                shutil.copyfile(path / name, archive / name)

    def _collect_results(self, summaries: Sequence[TableSummary]) -> Results:
        directory, entries = self.directory, [summary.entry for summary in summaries]
        runs = [run for entry in entries for run in entry.iterate_runs()]
        unfinished = {run.key: run for run in reversed(runs) if not run.is_finished(directory)}
        run_count, tables = len({run.key for run in runs}), [summary.table for summary in summaries]
        finished_count, notes = run_count - len(unfinished), []
        if unfinished:
            notes.append(
                f"Only {finished_count} of {run_count} runs are finished, so rows may differ in their seeds."
            )
        if any(entry not in entries for entry in self.plan.tables):
            notes.append(
                "The tables show the runs as they were last started. This call's study file or options "
                "describe other runs, which appear once the study is run with them."
            )
        cells = (cell for table in tables for row in table.rows for *_, cell in row.iterate_cells())
        if any(cell.difference and cell.difference.seeds == 1 for cell in cells):
            notes.append(
                "An interval from a single seed covers the variance over patients, but not over seeds."
            )
        return Results(
            **self.study.model_dump(include={"title", "metrics", "spread", "confidence"}),
            scale=entries[0].scale if entries else self.study.scale,
            runs=run_count,
            finished=finished_count,
            tables=tables,
            failures=[
                Failure(run=run.name, folder=self._format_run_directory(key), error=error)
                for key, run in reversed(unfinished.items())
                if (error := directory.read_error(key))
            ],
            stale=self._list_stale_runs(entries),
            notes=[*notes, *(note for summary in summaries for note in summary.list_notes())],
        )

    def _format_run_directory(self, key: str) -> str:
        return self.directory.format_relative(self.directory.get_run_directory(key))

    def _list_stale_runs(self, entries: Sequence[TableEntry]) -> list[StaleRun]:
        used_keys = {run.key for entry in entries for run in entry.iterate_runs()}
        configurations = {job.configuration for job in self.plan.jobs}
        stale_runs = []
        for key in self.directory.list_run_keys():
            if key not in used_keys:
                record = self.directory.read_job_record(key)  # Version 0.1.0 wrote none.
                is_code = (
                    not record
                    or record.configuration in configurations
                    or has_code_changed(record.code, self.code)
                )
                name, folder = record.name if record else None, self._format_run_directory(key)
                stale_runs.append(
                    StaleRun(run=name, folder=folder, changed="code" if is_code else "settings or data")
                )
        return stale_runs


def format_stale_notes(stale_runs: Sequence[StaleRun]) -> Iterator[str]:
    for cause in dict.fromkeys(run.changed for run in stale_runs):
        names = [f"{r.folder} ({r.run})" if r.run else r.folder for r in stale_runs if r.changed == cause]
        suffix = f" and {len(names) - MAX_NAMED_RUNS} more" if len(names) > MAX_NAMED_RUNS else ""
        yield (
            f"{len(names)} stale run(s) came from other {cause}, and are kept but not reused: "
            f"{', '.join(names[:MAX_NAMED_RUNS])}{suffix}."
        )


def _get_tabulated_runs(results: Results) -> set[str]:
    return {run for t in results.tables for row in t.rows if any(row.cells.values()) for run in row.runs}
