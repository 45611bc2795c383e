"""The Python interface of `freqseg study`: plan the runs, execute the unfinished ones, and tabulate."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freqseg import io
from freqseg.data.mapping import parse_label_mapping
from freqseg.errors import FreqsegError, emit_warning
from freqseg.hardware import select_device
from freqseg.inference.model import StrPath
from freqseg.studies.design import design_tables
from freqseg.studies.directory import StudyDirectory
from freqseg.studies.jobs import Job, Plan, hash_named_code, plan_jobs
from freqseg.studies.launch import run_locally
from freqseg.studies.results import Results
from freqseg.studies.schema import parse_study, validate_names
from freqseg.studies.sites import SiteReader
from freqseg.studies.slurm import resolve_parameters, run_on_cluster
from freqseg.studies.tables import list_remarks
from freqseg.studies.tabulation import Tabulator

type JobCallback = Callable[[Job], None]


@dataclass(frozen=True)
class Study:
    """A checked study. `devices` is empty if the user named none."""

    tabulator: Tabulator
    devices: Sequence[str]

    @property
    def plan(self) -> Plan:
        return self.tabulator.plan

    @property
    def unfinished_jobs(self) -> list[Job]:
        return [job for job in self.plan.jobs if job.unscored_cohorts]

    def run(self, jobs: int = 1, ended: JobCallback | None = None) -> Results:
        """Train and score the unfinished runs, `jobs` at a time on each device. `ended` gets each job."""
        if jobs < 1:
            raise FreqsegError(f"jobs must be >= 1, got {jobs}.")
        device_type = self._resolve_device_type()
        devices = [str(select_device(device)) for device in self.devices] or [str(select_device(device_type))]
        return _emit_warnings(
            self._tabulate_after_each(run_locally(self.unfinished_jobs, devices * jobs), ended)
        )

    def submit(
        self,
        parameters: Mapping[str, Any] | None = None,
        cluster: str = "slurm",
        ended: JobCallback | None = None,
    ) -> Results:
        """Run the unfinished runs as a job array, and wait for it. `parameters` are submitit's."""
        device_type = self._resolve_device_type()
        parameters = resolve_parameters(self.plan.jobs, device_type, parameters or {})
        jobs = run_on_cluster(self.unfinished_jobs, device_type, parameters, cluster)
        return _emit_warnings(self._tabulate_after_each(jobs, ended))

    def tabulate(self) -> Results:
        """Write the results and tables of all finished runs."""
        return _emit_warnings(self.tabulator.update_tables(is_training=False))

    def _resolve_device_type(self) -> str | None:
        """Return the type that the user named, or else that of the finished runs, if there are any."""
        named_type = self.devices[0].partition(":")[0] if self.devices else None
        records = (job.directory.read_job_record(job.key) for job in self.plan.jobs)
        used_types = {record.device_type for record in records if record and record.cost}
        if named_type and used_types and named_type not in used_types and self.unfinished_jobs:
            raise FreqsegError(
                f"The finished runs were trained on {min(used_types)}, and the planner chooses another "
                f"recipe for {named_type}. Give --device {min(used_types)}, or a new directory with -o."
            )
        return named_type or (min(used_types) if used_types and self.unfinished_jobs else None)

    def _tabulate_after_each(self, jobs: Generator[Job], callback: JobCallback | None) -> Results:
        results = self.tabulator.update_tables(is_training=True)
        with closing(jobs):
            for job in jobs:
                results = self.tabulator.update_tables(is_training=True)
                if callback:
                    callback(job)
        return results


def open_study(
    file: StrPath | Mapping[str, Any],
    out: StrPath,
    *,
    data: StrPath = ".",
    sites: Mapping[str, StrPath] | None = None,
    scale: str | None = None,
    tasks: Sequence[str] = (),
    devices: Sequence[str] = (),
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    groups: Mapping[str, Mapping[str, Any]] | None = None,
    tables_only: bool = False,
) -> Study:
    """Check a study and its data, and list its runs. Writes nothing.

    Args:
        file: A TOML file, or a dict with the same keys.
        data: The directory that the sites' paths are relative to.
        sites: Other paths for some sites, by name.
        scale: One of the file's scales, instead of its default.
        tasks: Run only these tasks. The tables keep the finished runs of the others.
        devices: All of one type. By default, that of the finished runs, or else CUDA if it is available.
        variants: Merged into the file's variants, by name. Their `network`, `losses` and `augment` take the
            same objects as `freqseg.train`.
        groups: Merged into the file's groups in the same way.
        tables_only: For `tabulate` alone: import no part, and skip the tasks whose data is missing.
    """
    device_types = {name.partition(":")[0] for name in devices}
    if len(device_types) > 1 or not device_types <= {"cpu", "cuda"}:
        raise FreqsegError(
            f"Cannot run one study on {', '.join(devices)}. Give cpu alone, or cuda:N for each GPU."
        )
    path, content = (
        (Path("study"), file) if isinstance(file, Mapping) else (Path(file), io.read_toml(Path(file)))
    )
    overrides = {key: dict(value) for key, value in (("variants", variants), ("groups", groups)) if value}
    directory = StudyDirectory(Path(out).absolute())
    with _prefix_errors(f"{path}: "):
        study = parse_study({"title": path.stem, **content}, scale, overrides)
        validate_names("task", tasks, study.tasks)
        validate_names("site", sites or {}, study.sites)
        designs = design_tables(study, path.absolute().parent)
        paths = {name: Path(data, site.path) for name, site in study.sites.items()}
        paths |= {name: Path(site_path) for name, site_path in (sites or {}).items()}
        selected = [design for design in designs if not tasks or design.task in tasks]
        if tables_only and directory.list_run_keys():
            selected = [
                d for d in selected if all(paths[name].exists() for name in study.tasks[d.task].site_names)
            ]
        for arm in [] if tables_only else [arm for design in selected for arm in design.arms]:
            with _prefix_errors(f"{arm.row.name}: "), arm.parts.load():
                pass  # A wrong import path or argument is reported before any run starts.
        plan = plan_jobs(
            study, selected, SiteReader(study.sites, paths, parse_label_mapping(study.map)), directory
        )
        code = hash_named_code([arm.parts for design in designs for arm in design.arms])
    return Study(Tabulator(study, plan, directory, code, [design.name for design in designs]), list(devices))


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except FreqsegError as error:
        raise FreqsegError(f"{prefix}{error}") from error


def _emit_warnings(results: Results) -> Results:
    for remark in list_remarks(results):
        emit_warning(remark)
    return results
