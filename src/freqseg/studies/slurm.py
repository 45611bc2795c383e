"""Running jobs on Slurm through submitit."""

import tempfile
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf, prod
from typing import Any

from freqseg.errors import FreqsegError
from freqseg.studies.jobs import Job
from freqseg.studies.launch import SerializedJob
from freqseg.studies.worker import record_process_exit

POLL_SECONDS = 1  # Between checks for result files.
STATE_POLL_SECONDS = 30  # Between calls to sacct.
MAX_LOG_LENGTH = 4000
MAX_REQUEUE_COUNT = 20  # By submitit, after its warning signal.
MAX_RESUBMISSION_COUNT = 3  # By this process, when a job ended without being requeued.
MAX_TIMEOUT_MINUTES = 12 * 60  # A longer run is requeued, and fits more partitions.
DEFAULT_STEP_VOXEL_COUNT = 500_000  # Assumed where the planner will choose the patch.

# Any other state, such as SUSPENDED or CONFIGURING, is not final. `Job.done` treats those two as final, and
# PREEMPTED as not final. FINISHED and INTERRUPTED are the local executor's.
_RESUMABLE_STATES = {"TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
_FINAL_STATES = {
    *("COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", "REVOKED", "FINISHED", "INTERRUPTED"),
    *_RESUMABLE_STATES,
}
# A default is omitted if the user gives one of these sbatch options, which conflict with it.
_ALTERNATIVES = {
    "cpus_per_task": ("cpus_per_gpu",),
    "mem_gb": ("mem", "mem_per_cpu", "mem_per_gpu"),
    "gpus_per_node": ("gres", "gpus", "gpus_per_task", "num_gpus"),
}


def resolve_parameters(
    jobs: Sequence[Job], device: str | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return submitit's parameters: estimates for the largest of `jobs`, with `overrides` on top.

    All jobs get the same resources, so that budgets in minutes are comparable.
    """
    options = {*overrides, *overrides.get("slurm_additional_parameters", {})}
    options = {option.removeprefix("slurm_").replace("-", "_") for option in options}
    has_gpu = device == "cuda" or not options.isdisjoint({"gpus_per_node", *_ALTERNATIVES["gpus_per_node"]})
    estimates = [_estimate_resources(job, has_gpu) for job in jobs]
    defaults = {key: max(estimate[key] for estimate in estimates) for key in estimates[0]}
    defaults |= {"gpus_per_node": 1} if device == "cuda" else {}
    defaults = {k: v for k, v in defaults.items() if options.isdisjoint(_ALTERNATIVES.get(k, ()))}
    return {"name": "freqseg", **defaults, **overrides}


def _estimate_resources(job: Job, has_gpu: bool) -> dict[str, int]:
    """The coefficients are generous assumptions. An underestimate of the time only causes a requeue."""
    patch = job.settings.get("data.patch")
    step_voxel_count = job.settings.get("data.batch", 8) * prod(patch) if patch else DEFAULT_STEP_VOXEL_COUNT
    cohorts = [job.source, *job.tests.values()]
    cpu_count = 4 if has_gpu else min(8, 2 * ceil(step_voxel_count / 250_000))
    # Each CPU prepares one case at a time. On a CPU, a step's activations are in main memory too.
    case_bytes = 32 * cpu_count * max(cohort.max_voxel_count for cohort in cohorts)
    step_bytes = 0 if has_gpu else 4096 * step_voxel_count
    step_seconds = max(0.05, step_voxel_count / (2e6 if has_gpu else 2.5e5))
    training_minutes = job.settings.get("train.minutes") or job.settings["train.steps"] * step_seconds / 60
    scoring_minutes = sum(len(c.dataset.cases) * (1 + c.max_voxel_count / 1e6) for c in cohorts) / 60
    return {
        "cpus_per_task": cpu_count,
        "mem_gb": 4 + ceil((case_bytes + step_bytes) / 2**30),
        "timeout_min": min(MAX_TIMEOUT_MINUTES, 15 + ceil(1.25 * training_minutes + scoring_minutes)),
    }


@dataclass
class _Submission:
    job: Job
    handle: Any
    resubmission_count: int = 0
    state: str = "UNKNOWN"
    is_final: bool = False

    def update_state(self) -> None:
        previous_state, self.state = self.state, self.handle.state.split()[0].rstrip("+").upper()
        # Slurm may requeue the job itself, so a resumable state is final only when it is seen twice.
        is_confirmed = self.state not in _RESUMABLE_STATES or self.state == previous_state
        self.is_final = self.state in _FINAL_STATES and is_confirmed


def run_on_cluster(
    jobs: Sequence[Job], device: str | None, parameters: Mapping[str, Any], cluster: str
) -> Generator[Job]:
    """Submit one job array and yield each job as it ends. With `device` None, each node chooses its own."""
    try:
        import submitit
    except ImportError as error:
        raise FreqsegError("A cluster needs submitit. Install it: pip install submitit") from error
    if not jobs:
        return
    # submitit sends jobs as pickles, so its directory is new and private. Its results are never unpickled.
    with tempfile.TemporaryDirectory(
        prefix=".submitit-", dir=jobs[0].directory.path, ignore_cleanup_errors=True
    ) as directory:

        def submit_jobs(jobs: Sequence[Job]) -> list[Any]:
            tasks = [SerializedJob.from_job(job) for job in jobs]
            try:
                options = {f"{cluster}_max_num_timeout": MAX_REQUEUE_COUNT}
                executor = submitit.AutoExecutor(directory.replace("%", "%%"), cluster=cluster, **options)
                executor.update_parameters(**parameters)
                with executor.batch():
                    return [executor.submit(task, device) for task in tasks]
            except (RuntimeError, NameError, ValueError, AssertionError, OSError) as error:
                raise FreqsegError(
                    f"Cannot submit the runs with {dict(parameters)}: {error}\n"
                    "Check Slurm, and set each parameter with --slurm KEY=VALUE."
                ) from error

        active = [_Submission(job, handle) for job, handle in zip(jobs, submit_jobs(jobs), strict=True)]
        last_state_poll = -inf
        try:
            while active:
                time.sleep(POLL_SECONDS)
                if cluster == "local" or time.monotonic() - last_state_poll >= STATE_POLL_SECONDS:
                    last_state_poll = time.monotonic()
                    active[0].handle.watcher.clear()  # It stops querying a job that it once saw as done.
                    for submission in active:
                        submission.update_state()
                for submission in [s for s in active if s.is_final or s.handle.paths.result_pickle.exists()]:
                    job, handle, state = submission.job, submission.handle, submission.state
                    active.remove(submission)
                    if state in _RESUMABLE_STATES and job.unscored_cohorts:
                        handle.cancel(check=False)
                        if submission.resubmission_count < MAX_RESUBMISSION_COUNT:
                            active.append(
                                _Submission(job, submit_jobs([job])[0], submission.resubmission_count + 1)
                            )
                            continue
                    message = f"Cluster job {handle.job_id} ended as {state}. Check mem_gb and timeout_min."
                    record_process_exit(job, message, (handle.stderr() or "")[-MAX_LOG_LENGTH:])
                    yield job
        finally:
            for submission in active:
                submission.handle.cancel(check=False)
