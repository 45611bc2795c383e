"""Running jobs on this machine, in this process or in one process each."""

import inspect
import multiprocessing
import pickle
import signal
import sys
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, Self

import cloudpickle
import torch

from freqseg.errors import FreqsegError
from freqseg.hardware import tune_process
from freqseg.studies.digests import is_library
from freqseg.studies.jobs import Job
from freqseg.studies.worker import execute_job, record_process_exit


@dataclass(frozen=True)
class SerializedJob:
    """A job that another process can call. It is never stored among the study's results."""

    payload: bytes
    search_path: list[str]

    @classmethod
    def from_job(cls, job: Job) -> Self:
        # A part's module is sent by value, so that the worker runs the code that was hashed.
        targets = [getattr(part.path, "func", part.path) for part in job.parts.by_key.values()]
        modules = {m for t in targets if (m := inspect.getmodule(t)) and not is_library(m.__name__)}
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cls(cloudpickle.dumps(job), list(sys.path))
        except (TypeError, pickle.PicklingError) as error:
            raise FreqsegError(
                f"Cannot send {job.name} to another process: {error}. Name its parts by import path."
            ) from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)

    def __call__(self, device: str | None) -> None:
        sys.path += [path for path in self.search_path if path not in sys.path]
        tune_process()
        execute_job(cloudpickle.loads(self.payload), device)

    def checkpoint(self, device: str | None) -> Any:
        """Called by submitit before a timeout or preemption. The requeued job resumes from its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, device)


def run_locally(jobs: Sequence[Job], devices: Sequence[str]) -> Generator[Job]:
    """Yield each job as it ends. Each of `devices` gets a process, unless there is only one."""
    if len(devices) > 1:
        yield from _run_in_processes(deque(jobs), deque(devices))
        return
    for job in jobs:
        execute_job(job, devices[0])
        yield job


def _execute_in_child(job: SerializedJob, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent terminates each child.
    torch.set_num_threads(1)
    job(device)


def _run_in_processes(pending: deque[Job], free_devices: deque[str]) -> Generator[Job]:
    """Start one process for each job, so that an out-of-memory kill ends no other run."""
    context: Any = multiprocessing.get_context("spawn")
    if "forkserver" in multiprocessing.get_all_start_methods():  # It imports torch only once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
    running: dict[Any, tuple[Any, Job, str]] = {}
    try:
        while pending or running:
            while pending and free_devices:
                job, device = pending.popleft(), free_devices.popleft()
                process = context.Process(
                    target=_execute_in_child, args=(SerializedJob.from_job(job), device)
                )
                process.start()
                running[process.sentinel] = process, job, device
            for sentinel in wait(list(running)):
                process, job, device = running.pop(sentinel)
                process.join()
                if code := process.exitcode:
                    message = f"Its process exited with code {code}. If memory ran out, use fewer --jobs."
                    record_process_exit(job, message)
                free_devices.append(device)
                yield job
    finally:
        for process, _, _ in running.values():
            process.terminate()
            process.join()
