"""The run directory: its files, and the rules that keep a run from being overwritten."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import tomli_w
from filelock import FileLock, Timeout
from torch import Tensor

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.inference.card import METADATA_FILE, WEIGHTS_FILE, ModelCard
from freqseg.inference.folds import FOLDS_FILE, get_fold_directory
from freqseg.io.records import read_record, write_record
from freqseg.io.tensors import read_tensors, write_tensors
from freqseg.metrics import Evaluation
from freqseg.runs.record import DataLocation, RunRecord
from freqseg.training.loop import Progress

LOCK_FILE = ".lock"
TEMPORARY_FILE_PATTERN = f".{'[0-9a-f]' * 8}-*"  # left by `io.atomic_path` after a kill


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def location_file(self) -> Path:
        return self.path / ".data-location.json"

    @property
    def recipe_file(self) -> Path:
        return self.path / "recipe.toml"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def shared_cases_file(self) -> Path:
        """The prepared cases, which rank 0 writes for the other ranks under torchrun."""
        return self.path / ".prepared-cases"

    @property
    def log_file(self) -> Path:
        return self.path / "log.csv"

    @property
    def fallback_log_file(self) -> Path:
        """The complete log, if `log_file` was still locked when training ended."""
        return self.path / "log-complete.csv"

    @property
    def scores_file(self) -> Path:
        return self.path / "validation.json"

    @property
    def base_scores_file(self) -> Path:
        """The base model's scores on the same cases, in a run with `--from`."""
        return self.path / "validation-before.json"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def folds_file(self) -> Path:
        return self.path / FOLDS_FILE

    def get_fold(self, index: int) -> RunDirectory:
        return RunDirectory(get_fold_directory(self.path, index))

    def has_run(self) -> bool:
        return self.record_file.exists() or self.folds_file.exists()

    def has_progress(self) -> bool:
        """Return whether any result of training is saved. A run without one may be replaced."""
        files = (self.path / WEIGHTS_FILE, self.checkpoint_file, self.log_file, self.scores_file)
        has_fold_progress = self.folds_file.exists() and self.get_fold(0).has_progress()
        return has_fold_progress or any(file.exists() for file in files)

    def remove_unstarted_run(self) -> None:
        """Remove the files of a run that has no progress, so that none of them describes its successor."""
        if self.folds_file.exists() and (fold := self.get_fold(0)).path.exists():
            fold.remove_unstarted_run()
            (fold.path / LOCK_FILE).unlink(missing_ok=True)
            with suppress(OSError):  # It may hold the user's files.
                fold.path.rmdir()
        # The files that `has_run` tests go last, so that an interruption leaves a replaceable run.
        for path in (self.recipe_file, self.path / METADATA_FILE, self.location_file, self.base_scores_file):
            path.unlink(missing_ok=True)
        self.record_file.unlink(missing_ok=True)
        self.folds_file.unlink(missing_ok=True)

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Lock the directory against other processes. Raise if training there would overwrite a result."""
        is_new = not self.path.exists()
        lock = FileLock(self.path / LOCK_FILE, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.has_run() and any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise FreqsegError(
                    f"{self.path} holds other files, and no run. Choose a new directory with -o."
                )
            lock.acquire()
        except Timeout:
            raise FreqsegError(
                f"Another process is training in {self.path}. Wait, or choose another directory with -o."
            ) from None
        except OSError as error:
            raise FreqsegError(f"Cannot use {self.path} as a run directory: {error.strerror}.") from error
        try:
            if self.has_progress() and not resume:
                raise FreqsegError(
                    f"{self.path} already holds a run. Continue it with --resume, "
                    "or choose a new directory with -o."
                )
            if self.has_run():
                for path in (*self.path.glob(TEMPORARY_FILE_PATTERN), self.shared_cases_file):
                    path.unlink(missing_ok=True)
            yield
        finally:
            lock.release()
            if is_new and not self.has_run():  # Rejected input leaves nothing behind.
                with suppress(OSError):
                    (self.path / LOCK_FILE).unlink(missing_ok=True)
                    self.path.rmdir()

    def read_record(self) -> RunRecord:
        return read_record(self.record_file, RunRecord)

    def read_data_location(self) -> DataLocation:
        """The result is empty for a directory that was copied without its hidden files."""
        if self.location_file.exists():
            return read_record(self.location_file, DataLocation)
        return self.read_record().legacy_location or DataLocation()

    def initialize(self, record: RunRecord, metadata: ModelCard, location: DataLocation) -> None:
        """Write the files that exist before the first step."""
        if not self.has_progress():
            self.remove_unstarted_run()
        write_record(self.location_file, location)
        write_record(self.record_file, record)
        self.write_metadata(metadata)
        if not self.recipe_file.exists():
            with io.write_atomically(self.recipe_file) as temporary:
                text = tomli_w.dumps(record.recipe.model_dump(exclude_none=True))
                temporary.write_text(text, encoding="utf-8")

    def write_metadata(self, metadata: ModelCard) -> None:
        write_record(self.path / METADATA_FILE, metadata)

    def write_log(self, rows: Sequence[Mapping[str, float]]) -> bool:
        """Return False if the file cannot be replaced, as on Windows while a spreadsheet has it open."""
        try:
            io.write_csv(self.log_file, rows)
        except FreqsegError:
            return False
        return True

    def read_log(self) -> list[dict[str, float]]:
        """Return the log's rows without their empty cells, or no rows before the first checkpoint."""
        path = self.fallback_log_file if self.fallback_log_file.exists() else self.log_file
        rows = csv.DictReader(io.read_text(path).splitlines() if path.exists() else [])
        try:
            return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]
        except (TypeError, ValueError) as error:
            raise FreqsegError(f"{path} was edited: {error}. Restore it, or remove it.") from error

    def write_checkpoint(
        self, progress: Progress, state: Mapping[str, Tensor], weights: Mapping[str, Tensor]
    ) -> None:
        """The checkpoint is written last, so the model file is never older than the step that it records."""
        write_tensors(self.path / WEIGHTS_FILE, weights, {"finished": progress.done >= 1})
        write_tensors(self.checkpoint_file, state, asdict(progress))

    def read_checkpoint(self) -> tuple[dict[str, Tensor] | None, Progress]:
        if not self.checkpoint_file.exists():
            return None, Progress()
        state, progress_fields = read_tensors(self.checkpoint_file)
        return state, Progress(**progress_fields)

    def finalize(self, record: RunRecord, scores: Evaluation | None) -> None:
        if scores:
            scores.save(self.scores_file)
        write_record(self.record_file, record.model_copy(update={"finished": True}))
        self.checkpoint_file.unlink()
