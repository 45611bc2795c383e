"""The runs of a study. Each is stored under a hash of its configuration and code."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from freqseg.runs.settings import Settings
from freqseg.studies.design import Arm, SiteSplit, TableDesign
from freqseg.studies.digests import hash_package, hash_values
from freqseg.studies.directory import StudyDirectory
from freqseg.studies.index import RowEntry, RunEntry, TableEntry
from freqseg.studies.parts import Parts
from freqseg.studies.results import VALIDATION_COLUMN
from freqseg.studies.schema import Noise, StudyFile
from freqseg.studies.sites import Cohort, SiteReader


@dataclass(frozen=True)
class Job:
    """One model to train and score.

    Attributes:
        configuration: The hash of all that determines the run apart from code.
        code: The result of `hash_named_code` when the job was planned.
        training: The source cases with the labels to train on, before any noise.
        source: The same cases with their reference labels, for validation.
    """

    name: str
    directory: StudyDirectory
    key: str
    configuration: str
    code: dict[str, str]
    settings: Settings
    parts: Parts
    noise: Noise | None
    training: Cohort
    source: Cohort
    tests: dict[str, Cohort]

    @property
    def seed(self) -> int:
        return int(self.settings["train.seed"])

    @property
    def run_directory(self) -> Path:
        return self.directory.get_run_directory(self.key)

    @property
    def unscored_cohorts(self) -> list[Cohort]:
        return [c for c in (self.source, *self.tests.values()) if not self.get_scores_file(c).exists()]

    @property
    def error(self) -> str | None:
        """The message of the last attempt, if it failed."""
        return self.directory.read_error(self.key) if self.unscored_cohorts else None

    def get_scores_file(self, cohort: Cohort) -> Path:
        return self.directory.get_scores_file(self.key, cohort.key)


@dataclass(frozen=True)
class Plan:
    """The selected tables, and their distinct jobs in seed order, so that a stopped study has whole rows."""

    tables: list[TableEntry]
    jobs: list[Job]


def hash_named_code(parts: Sequence[Parts]) -> dict[str, str]:
    """Return the digests of the code that is read from files: freqseg, and each import path of `parts`."""
    digests = {"freqseg": hash_package()}
    for variant_parts in parts:
        for part in variant_parts.by_key.values():
            if isinstance(part.path, str) and part.path not in digests:
                digests[part.path] = part.hash_code(variant_parts.directory)
    return digests


def plan_jobs(
    study: StudyFile, designs: Sequence[TableDesign], sites: SiteReader, directory: StudyDirectory
) -> Plan:
    """Read and check the sites of `designs`, and list their runs."""
    tables, jobs = [], dict[str, Job]()
    for design in designs:
        rows, cohorts = [], dict[str, Cohort]()
        for arm in design.arms:
            rows.append(RowEntry(definition=arm.row, runs=[]))
            for job in _create_jobs(study.seeds, design, arm, sites, directory):
                columns = {VALIDATION_COLUMN: job.source} | job.tests
                cohorts |= {cohort.key: cohort for cohort in columns.values()}
                keys = {column: cohort.key for column, cohort in columns.items()}
                fold = job.settings.get("split.fold")
                rows[-1].runs.append(
                    RunEntry(key=job.key, name=job.name, seed=job.seed, fold=fold, cohorts=keys)
                )
                first = jobs.setdefault(job.key, job)
                jobs[job.key] = replace(first, tests=first.tests | job.tests)
        tables.append(
            TableEntry(
                name=design.name,
                scale=study.scale,
                code=hash_named_code([arm.parts for arm in design.arms]),
                sites=[site for split in design.splits for site in split.test],
                rows=rows,
                patients=_number_patients(cohorts),
            )
        )
    return Plan(tables, sorted(jobs.values(), key=lambda job: study.seeds.index(job.seed)))


def _create_jobs(
    seeds: Sequence[int], design: TableDesign, arm: Arm, sites: SiteReader, directory: StudyDirectory
) -> list[Job]:
    code, part_digests = hash_named_code([arm.parts]), arm.parts.hash_code()
    options = arm.noise and arm.noise.model_dump(), arm.parts.describe_arguments()

    def create_job(seed: int, split: SiteSplit, fold: int) -> Job:
        name = f"{design.name} / {arm.row.name} / seed {seed}"
        settings = {key: value for key, value in arm.settings.items() if not key.startswith("split.fold")}
        settings["train.seed"] = seed
        if len(design.splits) > 1:
            name += f" / without {split.test[0]}"
        if design.fold_count:
            name += f" / fold {fold}"
            settings |= {"split.folds": design.fold_count, "split.fold": fold}
        source = sites.read_training(split.train, ())
        training = sites.read_training(split.train, arm.label_directories)
        tests = {site: sites.read_test(site, split.train) for site in split.test}
        configuration = hash_values(settings, options, training.key, source.key)
        key = hash_values(configuration, code["freqseg"], part_digests)
        return Job(
            name, directory, key, configuration, code, settings, arm.parts, arm.noise, training, source, tests
        )

    repeats = product(dict.fromkeys(seeds), design.splits, range(design.fold_count or 1))
    return [create_job(*repeat) for repeat in repeats]


def _number_patients(cohorts: Mapping[str, Cohort]) -> dict[str, dict[str, int]]:
    """Replace patient identifiers, which must not be stored, with consecutive numbers."""
    numbers: dict[Hashable, int] = {}
    return {
        key: {
            name: numbers.setdefault(patient, len(numbers) + 1) for name, patient in cohort.patients.items()
        }
        for key, cohort in cohorts.items()
    }
