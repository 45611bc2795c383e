"""Scoring directories of predicted masks against their references."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

from freqseg import io
from freqseg.data.label_tables import BACKGROUND, build_declared_table
from freqseg.data.labels import Region
from freqseg.data.mapping import (
    MappingSource,
    get_class_key,
    parse_class_id,
    parse_label_mapping,
    restrict_permutation,
)
from freqseg.data.mask_pairing import MaskPairing, pair_masks
from freqseg.errors import FreqsegError, emit_warning
from freqseg.io.dataset_json import DatasetMetadata, get_sidecar_path, read_dataset_metadata
from freqseg.io.label_files import ClassId
from freqseg.io.names import format_names
from freqseg.metrics.cases import score_case
from freqseg.metrics.classes import ClassOptions, MaskSummary, plan_scoring
from freqseg.metrics.evaluation import Evaluation
from freqseg.metrics.grids import read_mask_pair
from freqseg.metrics.provenance import PredictionManifests, validate_independence
from freqseg.metrics.scoring import ClassScores

PROTOCOLS = ("volume", "lrfs")


@dataclass(frozen=True)
class _CaseResult:
    """`scores` are by the files' own values, and stay valid for the classes that need no renumbering."""

    predicted: MaskSummary
    reference: MaskSummary
    has_spacing: bool
    scores: dict[int, ClassScores]


def evaluate(
    predicted: str | PathLike[str],
    reference: str | PathLike[str],
    *,
    classes: Iterable[int | str] | None = None,
    class_names: Mapping[int, str] | None = None,
    label_mapping: MappingSource = None,
    ignore: int | None = None,
    binary: bool = False,
    tolerance: float = 1.0,
    protocol: str = "volume",
    skip_missing: bool = False,
) -> Evaluation:
    """Score masks against their references, on the references' grids.

    Each side is a file, a directory of masks, a data set or a CSV, and masks are paired by file name.
    Classes are matched by name where both sides name them, and otherwise by value. A dataset.json in or
    beside the reference directory supplies class names, regions and nnU-Net's ignore label.

    Args:
        classes: The classes to score, by value or name. The default is every class in any of the files.
        class_names: Display names for label values, which override those that the files declare.
        label_mapping: Classes to read as others, by name or value, as in `{"tumor": "tumour", 2: 1}`.
        ignore: A value that marks voxels of the references to leave out.
        binary: Whether to score all classes together as one class, 1.
        tolerance: The largest distance that surface Dice counts as a match.
        protocol: "lrfs" adds `slice_dice`, the LRFS paper's Dice, to the whole-volume scores.
        skip_missing: Whether to leave out references that have no prediction, which is otherwise an error.
    """
    if protocol not in PROTOCOLS:
        raise FreqsegError(f"protocol must be one of {', '.join(PROTOCOLS)}; got {protocol!r}.")
    predicted, reference = Path(predicted), Path(reference)
    mapping = restrict_permutation(parse_label_mapping(label_mapping))
    pairing, manifests = pair_masks(predicted, reference), PredictionManifests()
    notes = [*pairing.notes, *_review_unpaired(pairing, predicted, reference, skip_missing)]
    notes += validate_independence(predicted, reference, pairing.pairs, manifests)

    metadata, predicted_classes = (
        _read_dataset_metadata(reference),
        _read_predicted_classes(predicted, reference),
    )
    selected = None if classes is None else [parse_class_id(class_id) for class_id in classes]
    declared = _build_declared_classes(metadata, selected, class_names or {})
    named_values = {*declared, *(class_names or ()), *(c for c in selected or () if isinstance(c, int))}
    ignore = metadata.ignore_label if ignore is None else ignore
    score_masks = partial(score_case, tolerance=tolerance, by_slice=protocol == "lrfs")

    # The classes are known only after every file is read. Scoring at once saves most sets a second reading.
    results = []
    for pair in pairing.pairs:
        labels = read_mask_pair(pair)
        summaries = [
            MaskSummary.from_label(label, manifests.get_class_values(label.path) or default_classes)
            for label, default_classes in zip(labels, (predicted_classes, {}), strict=True)
        ]
        values = {value for summary in summaries for value in summary.table.values} - {0, ignore}
        scores = {}
        if not (mapping or binary or metadata.regions) and len(values) < io.MAX_CLASSES:
            by_value = {
                value: Region("", (value,)) for value in values if selected is None or value in selected
            }
            scores = score_masks(labels[0].array, labels[1].array, labels[1], by_value, ignore=ignore)
        results.append(_CaseResult(summaries[0], summaries[1], labels[1].has_spacing, scores))
        notes += labels[0].notes + labels[1].notes
    units = _select_units({result.reference.table.path: result.has_spacing for result in results})
    plan = plan_scoring(
        [result.predicted for result in results],
        [result.reference for result in results],
        ClassOptions(declared, named_values, selected, mapping, ignore, binary),
    )

    cases = {}
    for pair, result, merges, unknown_names in zip(
        pairing.pairs, results, plan.merges, plan.unknown_names, strict=True
    ):
        tables = result.predicted.table, result.reference.table
        values = {
            m.get(value, value) for table, m in zip(tables, merges, strict=True) for value in table.values
        }
        present = {
            key: region
            for key, region in plan.classes.items()
            if values.intersection(region.values) and region.name not in unknown_names
        }
        is_scored = all(len(r.values) == 1 and r.values[0] in result.scores for r in present.values())
        if is_scored and not any(merges) and plan.ignore == ignore:
            scores = {key: result.scores[region.values[0]] for key, region in present.items()}
        else:
            labels = read_mask_pair(pair)
            masks = [io.remap_values(label.array, merge) for label, merge in zip(labels, merges, strict=True)]
            scores = score_masks(masks[0], masks[1], labels[1], present, ignore=plan.ignore)
        cases[pair.name] = scores if selected is None else dict.fromkeys(plan.classes, ClassScores()) | scores
    names = {
        key: region.name for key, region in plan.classes.items() if region.name != io.describe_value(key)
    }
    evaluation = Evaluation(
        cases,
        units,
        tolerance,
        class_names=({} if binary else metadata.label_names) | names | dict(class_names or {}),
        notes=tuple(dict.fromkeys([*notes, *plan.notes])),
        skipped=pairing.missing_predictions,
        source_paths=tuple(path for pair in pairing.pairs for path in pair.source_paths),
    )
    for note in evaluation.notes:
        emit_warning(note)
    return evaluation


def _review_unpaired(pairing: MaskPairing, predicted: Path, reference: Path, skip_missing: bool) -> list[str]:
    """A missing prediction would flatter the mean, so it is an error. A missing reference is a note."""
    missing, unreferenced = pairing.missing_predictions, pairing.missing_references
    if missing and not skip_missing:
        hint = f" These predictions have no reference: {format_names(unreferenced)}." if unreferenced else ""
        raise FreqsegError(
            f"{predicted} has no prediction for {len(missing)} of the {len(missing) + len(pairing.pairs)} "
            f"cases in {reference}: {format_names(missing, 10)}.{hint} Predict or rename them, or leave them "
            "out with --skip-missing (skip_missing=True in Python)."
        )
    if not unreferenced:
        return []
    return [f"Left out, for having no reference ({len(unreferenced)}): {format_names(unreferenced)}."]


def _read_dataset_metadata(reference: Path) -> DatasetMetadata:
    """Read a Decathlon or nnU-Net v2 dataset.json in the references' directory, or beside it."""
    directory = (reference if reference.is_dir() else reference.parent).absolute()
    sidecars = [get_sidecar_path(reference)] if reference.is_file() else []
    candidates = [*sidecars, directory / "dataset.json", directory.parent / "dataset.json"]
    path = next(filter(Path.is_file, candidates), None)
    return read_dataset_metadata(path) if path else DatasetMetadata()


def _read_predicted_classes(predicted: Path, reference: Path) -> dict[str, list[int]]:
    """Return the values of each class, background first, if the predictions have their own dataset.json."""
    metadata = _read_dataset_metadata(predicted)
    names, reference_names = metadata.label_names, _read_dataset_metadata(reference).label_names
    # Without a common name, the two files may describe one numbering in different words.
    shared_keys = {*map(get_class_key, names.values())} & {*map(get_class_key, reference_names.values())}
    if metadata.regions or names == reference_names or (reference_names and not shared_keys - {BACKGROUND}):
        return {}
    background = next((value for value, name in names.items() if get_class_key(name) == BACKGROUND), 0)
    classes = {name: [value] for value, name in names.items() if value != background}
    return {BACKGROUND: [background]} | classes if classes else {}


def _build_declared_classes(
    metadata: DatasetMetadata, selected: list[ClassId] | None, class_names: Mapping[int, str]
) -> dict[int, tuple[ClassId, ...]]:
    values = {class_id for class_id in selected or () if isinstance(class_id, int)}
    # Classes that are selected by value are label values, and not the regions that consist of them.
    declared = build_declared_table(metadata.label_names, {} if values else metadata.regions)
    declared |= {value: (name,) for value, name in class_names.items() if name.casefold() == "background"}
    if {1, 255} <= {*values, *class_names}:
        declared = {1: (1,), 255: (255,)} | declared
    return declared


def _select_units(has_spacing: Mapping[Path | str, bool]) -> str:
    """Return the unit of distances, given for each case whether it has a voxel size. Raises on a mixture."""
    examples = {flag: source for source, flag in has_spacing.items()}
    if len(examples) > 1:
        raise FreqsegError(
            f"{examples[True]} has a voxel size and {examples[False]} has none, so their distances cannot be "
            "averaged. Score the two kinds of file separately."
        )
    return "pixels" if False in examples else "mm"
