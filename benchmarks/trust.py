"""Measure the error of the expected Dice, and how well the flag finds poor masks, at unseen sites.

    python benchmarks/trust.py --task RUN SITE... [--task RUN SITE...]...

Each model is calibrated again on its held-out cases, as at the end of training. No file is changed.
The last table leaves each task out of the choice of the default exponent.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import freqseg
from freqseg.data.cases import Case
from freqseg.data.checks import check_dataset
from freqseg.data.layouts import find_dataset
from freqseg.inference.expected_dice import CalibrationSample, DiceCalibration, compute_flag_threshold
from freqseg.inference.prediction import Prediction
from freqseg.inference.trust import LOW_DICE_REASON, Trust
from freqseg.runs.calibration import measure_cases
from freqseg.runs.held_out import find_held_out_cases
from freqseg.runs.validation import score_cases

POOR_DICE, GOOD_DICE = 0.6, 0.85


@dataclass
class Task:
    name: str
    flag_threshold: float
    validation_samples: list[CalibrationSample]
    test_samples: list[CalibrationSample]
    trusts: list[Trust]

    def get_rows(
        self, calibration: DiceCalibration | None = None, flag_threshold: float | None = None
    ) -> np.ndarray:
        """Return (cases, 3): Dice, expected Dice and flag. Another `calibration` has no limit by volume."""
        rows = []
        for sample, trust in zip(self.test_samples, self.trusts, strict=True):
            expected_dice, is_flagged = trust.expected_dice, trust.flagged
            if calibration:
                expected_dice = calibration.estimate_dice(sample.certainties, {})
                has_fault = trust.flagged and trust.reasons[0] != LOW_DICE_REASON.format(self.flag_threshold)
                is_flagged = has_fault or expected_dice < (flag_threshold or self.flag_threshold)
            rows.append((sample.dice, expected_dice, is_flagged))
        return np.array(rows)


def measure_task(run: Path, *sites: Path) -> Task:
    model = freqseg.load(run)
    labels = model.metadata.labels
    _, validation, samples = measure_cases(model, find_held_out_cases(run), labels)
    calibration = DiceCalibration().fit_samples(samples)
    model.metadata = model.metadata.model_copy(update={"calibration": calibration, "validation": validation})
    print(f"{run.name}: {validation}, {calibration}", flush=True)
    task = Task(run.name, model.metadata.flag_threshold, samples, [], [])
    results = {}

    def record_result(case: Case, prediction: Prediction) -> None:
        results[case.name] = prediction.certainties, prediction.trust

    for site in sites:
        results.clear()
        checked = check_dataset(find_dataset(site), lambda *_: None)
        checked.raise_problems()
        scores = score_cases(model, checked.cases, checked.label_spec, on_prediction=record_result)
        for name, (certainties, trust) in results.items():
            if (dice := scores.by_case[name].dice) is not None:
                task.test_samples.append(CalibrationSample(certainties, dice))
                task.trusts.append(trust)
    return task


def iterate_left_out_rows(tasks: Sequence[Task]) -> Iterator[np.ndarray]:
    for task in tasks:
        samples = [sample for other in tasks if other is not task for sample in other.test_samples]
        yield task.get_rows(DiceCalibration().fit_samples(samples).fit_samples(task.validation_samples))


def print_table(title: str, tasks: Sequence[Task], tables: Sequence[np.ndarray]) -> None:
    print(f"\n{title}\n| task | masks | Dice | expected | error | flagged: poor | middling | good |")
    for name, table in [*zip((task.name for task in tasks), tables, strict=True), ("all", np.vstack(tables))]:
        dice, expected_dice, is_flagged = table.T
        means = [f"{100 * values.mean():.1f}" for values in (dice, expected_dice, abs(expected_dice - dice))]
        groups = dice < POOR_DICE, (dice >= POOR_DICE) & (dice <= GOOD_DICE), dice > GOOD_DICE
        counts = [f"{is_flagged[group].sum():.0f} of {group.sum()}" for group in groups]
        print(f"| {' | '.join([name, str(len(table)), *means, *counts])} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--task", type=Path, nargs="+", action="append", required=True, metavar="RUN SITE")
    tasks = [measure_task(*paths) for paths in parser.parse_args().task]
    print_table("Calibrated", tasks, [task.get_rows() for task in tasks])
    print_table(
        "Without validation cases",
        tasks,
        [task.get_rows(DiceCalibration(), compute_flag_threshold(None)) for task in tasks],
    )
    print_table("Leaving each task out", tasks, list(iterate_left_out_rows(tasks)))


if __name__ == "__main__":
    main()
