"""Jobs that use freqseg's Python API: `with_freqseg.py JOB ARGUMENTS_AS_JSON` prints the job's seconds."""

import contextlib
import json
import sys
import time

import freqseg
from freqseg.runs.events import TrainingCallback

WARMUP_STEP_COUNT = 5


class StepTimer(TrainingCallback):
    def __init__(self) -> None:
        self.timestamps: dict[int, float] = {}

    def on_step(self, progress, remaining_seconds) -> None:
        self.timestamps[progress.step] = time.perf_counter()


class ExitBeforeTraining(TrainingCallback):
    def enter_training(self, progress):
        raise SystemExit


def time_step(data, out, step_count, recipe, settings, device) -> float:
    timer = StepTimer()
    options = {"recipe": recipe, "settings": settings, "device": device, "callback": timer, "report": False}
    freqseg.train(data, out, steps=step_count, **options)
    # The callback is not called after every step.
    first_step, *_, last_step = (step for step in timer.timestamps if WARMUP_STEP_COUNT <= step < step_count)
    return (timer.timestamps[last_step] - timer.timestamps[first_step]) / (last_step - first_step)


def prepare_dataset(data, out, device) -> None:
    with contextlib.suppress(SystemExit):
        freqseg.train(data, out, device=device, callback=ExitBeforeTraining(), report=False)


def inspect_dataset(data, out) -> None:
    freqseg.inspect(data).save(out)


def predict_masks(run, inputs, out, device) -> None:
    # The peers draw no page and skip no finished scan.
    results = freqseg.predict(freqseg.load(run, device=device), inputs, out, report=False, overwrite=True)
    assert not any(result.error for result in results)


if __name__ == "__main__":
    job, arguments = sys.argv[1], json.loads(sys.argv[2])
    jobs = {
        "step": time_step,
        "prepare": prepare_dataset,
        "inspect": inspect_dataset,
        "predict": predict_masks,
    }
    api_function = getattr(freqseg, "train" if job in ("step", "prepare") else job)  # Imports are not timed.
    start = time.perf_counter()
    result = jobs.get(job, api_function)(**arguments)
    print(result if job == "step" else time.perf_counter() - start)
