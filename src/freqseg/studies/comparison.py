"""`freqseg.compare_masks`: whether one model's masks are better than another's, with paired intervals."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from math import inf
from os import PathLike
from pathlib import Path
from statistics import fmean

from freqseg import io
from freqseg.data.mapping import MappingSource
from freqseg.data.mask_pairing import MaskPair, pair_masks
from freqseg.data.patients import infer_patients
from freqseg.errors import FreqsegError, FreqsegWarning, emit_warning
from freqseg.io.directories import is_prediction_directory
from freqseg.io.names import format_names
from freqseg.metrics import METRICS, ClassScores, Evaluation, evaluate
from freqseg.studies.comparison_results import CONFIDENCE, Comparison, PairedDifference, PairedScores
from freqseg.studies.intervals import estimate_mean
from freqseg.studies.scores import (
    CaseKey,
    CaseScores,
    ColumnScores,
    average_by_patient,
    has_unpaired_false_positive,
    subtract_by_patient,
)

type StrPath = str | PathLike[str]
type _ReferenceKey = tuple[Path, ...]

COMPARED_METRICS = ("dice", "surface_dice", "assd", "hd95")


def compare_masks(
    masks_a: StrPath | Sequence[StrPath],
    masks_b: StrPath | Sequence[StrPath],
    reference: StrPath,
    *,
    classes: Iterable[int | str] | None = None,
    label_mapping: MappingSource = None,
    ignore: int | None = None,
    binary: bool = False,
    tolerance: float = 1.0,
    skip_missing: bool = False,
    include_edited: bool = False,
) -> Comparison:
    """Score two sets of masks against `reference`, and return B minus A with paired 95% intervals.

    The arguments that `evaluate` also has mean the same here.

    Args:
        masks_a: A directory of masks, or a list with one for each seed. Seeds are paired in order. A single
            directory is paired with every seed of the other side.
        include_edited: Also compare the cases whose mask was edited since `predict` wrote it. By default they
            are left out, since such a mask is not the model's, and the other model may have trained on it.
    """
    paths_a, paths_b = _list_seeds(masks_a, masks_b)
    paths, selected = list(dict.fromkeys(paths_a + paths_b)), None if classes is None else list(classes)
    with warnings.catch_warnings(
        action="ignore", category=FreqsegWarning
    ):  # Each note is issued once, below.
        evaluations = {
            path: evaluate(
                path,
                reference,
                classes=selected,
                label_mapping=label_mapping,
                ignore=ignore,
                binary=binary,
                tolerance=tolerance,
                skip_missing=skip_missing,
            )
            for path in paths
        }
    pairs = {p: {pair.reference.paths: pair for pair in pair_masks(p, Path(reference)).pairs} for p in paths}
    notes = [note for evaluation in evaluations.values() for note in evaluation.redacted_notes]
    cases = _select_cases(pairs, include_edited, notes)
    patients = _assign_patients([pairs[paths[0]][case] for case in cases])
    names = _name_classes(evaluations, pairs, cases)
    class_names = list(dict.fromkeys(name for by_key in names.values() for name in by_key.values()))

    def collect_scores(seed_paths: Sequence[Path]) -> ColumnScores:
        scores = {}
        for seed, path in enumerate(seed_paths):
            for index, case in enumerate(cases):
                by_key = evaluations[path].cases[pairs[path][case].name]
                by_name = {name: by_key[key] for key, name in names[path].items() if key in by_key}
                records = {name: asdict(by_name.get(name, ClassScores())) for name in class_names}
                key = CaseKey(seed, patients[index], 0, str(index))
                scores[key] = CaseScores(dict(records), evaluations[path].units, is_complete=True)
        return scores

    scores_a, scores_b = collect_scores(paths_a), collect_scores(paths_b)
    if has_unpaired_false_positive(scores_b, scores_a):
        notes.append(
            "Where only one side predicts a class that the reference lacks, the other counts as perfect. "
            "The difference is therefore not that of the two means."
        )
    if len(set(patients)) < 2:
        notes.append("There is only one patient, so no interval can be computed.")
    comparison = Comparison(
        overall=_compare_scores(scores_a, scores_b, None, 1),
        classes={name: _compare_scores(scores_a, scores_b, name, len(class_names)) for name in class_names},
        units=evaluations[paths[0]].units,
        case_count=len(cases),
        patient_count=len(set(patients)),
        seed_count=len(paths_a),
        notes=tuple(dict.fromkeys(notes)),
    )
    if "dice" not in comparison.difference:
        raise FreqsegError(f"Neither the masks nor {reference} have a class to score. Check the paths.")
    for note in comparison.notes:
        emit_warning(note)
    return comparison


def _list_seeds(*sides: StrPath | Sequence[StrPath]) -> tuple[list[Path], list[Path]]:
    a, b = ([Path(side)] if isinstance(side, str | PathLike) else list(map(Path, side)) for side in sides)
    seed_count = max(len(a), len(b))
    if not (a and b and {len(a), len(b)} <= {1, seed_count}):
        raise FreqsegError(
            f"A has {len(a)} directories and B has {len(b)}. Give both one for each seed, or give one side a "
            "single directory."
        )
    return a * (seed_count // len(a)), b * (seed_count // len(b))


def _select_cases(
    pairs: dict[Path, dict[_ReferenceKey, MaskPair]], include_edited: bool, notes: list[str]
) -> list[_ReferenceKey]:
    """Return the references that have an unedited mask in every directory, and note the others."""
    case_names = {case: pair.name for by_case in pairs.values() for case, pair in by_case.items()}
    cases = [case for case in case_names if all(case in by_case for by_case in pairs.values())]
    if not cases:
        raise FreqsegError(f"{format_names(pairs)} have no case in common. Predict the same scans into each.")
    if unpaired := [name for case, name in case_names.items() if case not in cases]:
        notes.append(f"Left out, for lacking a mask in some directory: {format_names(unpaired, 10)}.")
    edited: dict[_ReferenceKey, str] = {}
    for path in () if include_edited else filter(is_prediction_directory, pairs):
        from freqseg.inference.corrections import MaskDirectory  # It imports torch.

        masks = MaskDirectory(path).list_current_masks()
        files = {file for m in masks if m.measurement.is_edited for file in (m.mask, m.file)}
        edited |= {
            case: case_names[case] for case in cases if pairs[path][case].predicted.paths[0].name in files
        }
    if edited:
        message = f"Left out, because a mask was edited after `predict`: {format_names(edited.values(), 10)}."
        if len(edited) == len(cases):
            raise FreqsegError(f"{message} No case remains. Use --include-edited to compare edited masks.")
        notes.append(message)
    return [case for case in cases if case not in edited]


def _assign_patients(pairs: Sequence[MaskPair]) -> list[int]:
    """Number the patients that a CSV states, or else those that the case names imply."""
    inferred = infer_patients([pair.name for pair in pairs])
    numbers: dict[str, int] = {}
    return [
        numbers.setdefault(pair.reference.patient or patient, len(numbers))
        for pair, patient in zip(pairs, inferred, strict=True)
    ]


def _name_classes(
    evaluations: dict[Path, Evaluation],
    pairs: dict[Path, dict[_ReferenceKey, MaskPair]],
    cases: Sequence[_ReferenceKey],
) -> dict[Path, dict[int, str]]:
    """Give a class of the references one name, even if only one model names it, or each differently."""
    identities: dict[tuple[Path, int], object] = {}
    names: dict[object, str] = {}
    for path, evaluation in evaluations.items():
        for key in evaluation.classes:
            scores = [evaluation.cases[pairs[path][case].name].get(key, ClassScores()) for case in cases]
            counts, name = tuple(item.reference_voxels for item in scores), evaluation.class_name(key)
            identity = identities[path, key] = (key, counts) if any(counts) else name
            if names.get(identity) in (None, io.describe_value(key)):
                names[identity] = name
    return {
        path: {key: names[identities[path, key]] for key in evaluation.classes}
        for path, evaluation in evaluations.items()
    }


def _compare_scores(
    scores_a: ColumnScores, scores_b: ColumnScores, class_name: str | None, comparison_count: int
) -> PairedScores:
    result = PairedScores({}, {}, {})
    for metric in COMPARED_METRICS:
        for means, scores in ((result.a, scores_a), (result.b, scores_b)):
            values = average_by_patient(scores, metric, class_name).values()
            means[metric] = fmean(values) if values else None
        if differences := subtract_by_patient(scores_b, scores_a, metric, class_name):
            estimate, limit = estimate_mean([differences]), inf if METRICS[metric].is_distance else 1
            low, high = estimate.compute_interval(CONFIDENCE, comparison_count, limit) or (None, None)
            p_value = estimate.compute_p_value(comparison_count)
            result.difference[metric] = PairedDifference(estimate.mean, low, high, p_value)
    return result
