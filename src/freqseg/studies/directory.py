"""The layout of a study's output directory, and the records that workers leave in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from freqseg.io.records import Record, read_record
from freqseg.studies.results import Cost


class JobRecord(Record):
    """`jobs/KEY.json`. It is written before training, and completed after it.

    Attributes:
        configuration: The hash of all that determines the run apart from code.
        code: The digests of freqseg and of each import path.
        loss_fractions: Each weighted term's mean magnitude, relative to that of the total loss.
    """

    format_version: Literal[1] = 1
    name: str
    configuration: str
    code: dict[str, str]
    device_type: str
    cost: Cost | None = None
    loss_fractions: dict[str, float] = {}


class FailureRecord(Record):
    """`failures/KEY.json`. `details` is a traceback, or the end of a cluster job's log."""

    format_version: Literal[1] = 1
    error: str
    details: str = ""


@dataclass(frozen=True)
class StudyDirectory:
    path: Path

    def get_run_directory(self, run_key: str) -> Path:
        return self.path / "runs" / run_key

    def get_record_file(self, run_key: str) -> Path:
        return self.path / "jobs" / f"{run_key}.json"

    def get_failure_file(self, run_key: str) -> Path:
        return self.path / "failures" / f"{run_key}.json"

    def get_lock_file(self, name: str) -> Path:
        return self.path / "locks" / name

    def get_scores_file(self, run_key: str, cohort_key: str) -> Path:
        """A new or changed test site needs new scores, but no new model."""
        return self.path / "scores" / f"{run_key}-{cohort_key}.json"

    def get_examples_file(self, run_key: str, cohort_key: str) -> Path:
        return self.path / "examples" / f"{run_key}-{cohort_key}.safetensors"

    def format_relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def list_run_keys(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("runs/[!.]*/"))

    def read_job_record(self, run_key: str) -> JobRecord | None:
        path = self.get_record_file(run_key)
        return read_record(path, JobRecord) if path.exists() else None

    def read_error(self, run_key: str) -> str | None:
        path = self.get_failure_file(run_key)
        return read_record(path, FailureRecord).error if path.exists() else None
