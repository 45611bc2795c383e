"""The checks that a resumed run has the same settings, custom parts and data as the stored one."""

from collections.abc import Mapping

from freqseg.data.mapping import LabelMapping
from freqseg.errors import FreqsegError
from freqseg.runs.custom_parts import CustomParts
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.directory import RunDirectory
from freqseg.runs.record import RunRecord
from freqseg.runs.request import TrainingRequest
from freqseg.runs.settings import flatten_recipe, resolve_settings


class ResumeError(FreqsegError):
    """The arguments or the data differ from those of the stored run."""

    def __init__(self, directory: RunDirectory, changes: list[str]) -> None:
        super().__init__(
            f"Cannot resume {directory.path}: {'; '.join(changes)}. Undo that, or train into a new directory."
        )


def describe_changes(stored: Mapping[str, object], current: Mapping[str, object]) -> list[str]:
    """Return a phrase for each key of `current` whose value differs from `stored`. None means unset."""
    return [
        f"{key} was {'not set' if stored.get(key) is None else stored[key]} "
        f"and is now {'not set' if value is None else value}"
        for key, value in current.items()
        if value != stored.get(key)
    ]


def describe_part_changes(stored_names: Mapping[str, str], parts: CustomParts) -> list[str]:
    return describe_changes(stored_names, dict.fromkeys(stored_names) | parts.get_names())


def describe_mapping_changes(stored: LabelMapping, current: LabelMapping) -> list[str]:
    """Like a setting, a mapping need not be repeated."""
    stored_text, current_text = (
        ", ".join(map("=".join, sorted(rules))) or None for rules in (stored, current)
    )
    return describe_changes({"--map": stored_text}, {"--map": current_text or stored_text})


def describe_parent_change(stored_hash: str | None, request: TrainingRequest) -> list[str]:
    """The base model must be given again, because the run stores only its hash."""
    return describe_changes({"the model of --from": stored_hash}, {"the model of --from": request.parent})


def validate_resumed_settings(directory: RunDirectory, record: RunRecord, request: TrainingRequest) -> None:
    stored_settings = flatten_recipe(record.recipe)
    file_settings = resolve_settings(directory.recipe_file) if directory.recipe_file.exists() else {}
    changes = describe_changes(stored_settings, file_settings)
    changes += describe_changes(stored_settings, request.settings)
    changes += describe_mapping_changes(record.label_mapping, request.label_mapping)
    changes += describe_parent_change(record.parent, request)
    if record.legacy_location is None:  # Format 1 did not record the name of a custom network.
        changes += describe_part_changes(record.custom_parts, request.parts)
    elif request.parts.losses or request.parts.augment is not None:
        changes.append("the run used no custom losses or augment")
    if changes:
        raise ResumeError(directory, changes)


def validate_resumed_data(directory: RunDirectory, record: RunRecord, analysis: DatasetAnalysis) -> None:
    if names := sorted({name for name, _ in record.cases.items() ^ analysis.digests.items()}):
        change = f"{len(names)} case(s) were added, removed or changed ({', '.join(names[:5])})"
        raise ResumeError(directory, [change])
    if names := sorted(set(record.validation) ^ {case.name for case in analysis.validation}):
        change = f"{len(names)} case(s) moved between training and validation ({', '.join(names[:5])})"
        raise ResumeError(directory, [change])
