"""Combining data sets: channels, classes, ignore labels and patients are matched by name, not by position.

Only declared metadata is used, and no file is read. Names inside label files are matched by `check_dataset`.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from freqseg.data.cases import Case, Dataset
from freqseg.data.mapping import LabelMapping, get_class_key, select_rules
from freqseg.errors import FreqsegError
from freqseg.io.label_files import ClassId
from freqseg.io.names import is_placeholder_name, make_absolute, normalize_name

# Replaces ignore labels that differ between data sets. A data set that declares no classes may use any value
# up to 255, or 65535, as a class.
SHARED_IGNORE_LABEL = 65534


def pool_datasets(datasets: Mapping[str, Dataset] | Sequence[Dataset]) -> Dataset:
    """Combine data sets into one, in the channel order and class values of the first that names them.

    A mapping's keys are the site names; a sequence's are derived from the paths. Cases are renamed to
    `site/case`. A single data set is returned unchanged.
    """
    sites = dict(datasets) if isinstance(datasets, Mapping) else _assign_site_names(datasets)
    if not sites:
        raise FreqsegError("The list of data sets is empty. Give at least one.")
    if len(sites) == 1:
        return next(iter(sites.values()))
    sites = _match_classes(_match_channels(sites))
    members = list(sites.values())
    channel_names = {tuple(map(normalize_name, d.channel_names)): d.channel_names for d in reversed(members)}
    channel_names.pop((), None)
    return Dataset(
        root=Path(os.path.commonpath([dataset.root.absolute() for dataset in members])),
        cases=tuple(
            replace(
                case,
                name=f"{site}/{case.name}",
                site=f"{site}/{case.site}" if case.site else site,
                dataset_name=site,
            )
            for site, dataset in sites.items()
            for case in dataset.cases
        ),
        label_names={value: name for d in reversed(members) for value, name in d.label_names.items()},
        # A name such as "CT" selects the normalisation, so it is kept only if no site contradicts it.
        channel_names=next(iter(channel_names.values())) if len(channel_names) == 1 else (),
        ignore_label=next((d.ignore_label for d in members if d.ignore_label is not None), None),
        problems=tuple(problem for dataset in members for problem in dataset.problems),
        notes=tuple(dict.fromkeys(note for dataset in members for note in dataset.notes)),
        merged_values=frozenset().union(*(dataset.merged_values for dataset in members)),
        regions=members[0].regions,
        label_mapping=members[0].label_mapping,
    )


def align_dataset(dataset: Dataset, reference: Dataset) -> Dataset:
    """Express a test data set in the channel order and class values of the training data set `reference`.

    A class that only `dataset` names gets a value that `reference` does not declare. Score with the result's
    `ignore_label`, and leave out each case's `unlabelled_values`.
    """
    site = str(dataset.root)
    class_keys = [set(_get_class_keys(d).values()) for d in (dataset, reference)]
    is_remapped = any(d.merged_values or d.label_mapping for d in (dataset, reference))
    if all(class_keys) and set.isdisjoint(*class_keys) and not is_remapped:
        raise FreqsegError(
            f"{site} names the classes {_format_classes(dataset)}, and the training data "
            f"{_format_classes(reference)}. Classes are matched by name: use the same names in dataset.json."
        )
    return _match_classes(_match_channels({"the training data": reference, site: dataset}))[site]


def _assign_site_names(datasets: Sequence[Dataset]) -> dict[str, Dataset]:
    """Name each data set after its root directory, adding parents or an index until the names are unique."""
    roots = [make_absolute(dataset.root) for dataset in datasets]
    for depth in (1, 2, 3):
        names = ["_".join(root.parts[1:][-depth:]) for root in roots]
        if len(set(names)) == len(names):
            return dict(zip(names, datasets, strict=True))
    return {f"{roots[index].name}_{index + 1}": dataset for index, dataset in enumerate(datasets)}


def _match_channels(sites: Mapping[str, Dataset]) -> dict[str, Dataset]:
    named = {site: d for site, d in sites.items() if not all(map(is_placeholder_name, d.channel_names))}
    matched = dict(sites)
    reference_site = next(iter(named), "")
    for site, dataset in named.items():
        expected = named[reference_site].channel_names
        order = _find_channel_order(dataset.channel_names, expected)
        comparison = (
            f"{site} has the channels {', '.join(dataset.channel_names)}, "
            f"and {reference_site} has {', '.join(expected)}"
        )
        if order is None:
            raise FreqsegError(f"{comparison}. Channels are matched by name: use the same names in both.")
        if set(map(normalize_name, dataset.channel_names)) != set(map(normalize_name, expected)):
            note = f"{comparison}. They are read as the same input."
            dataset = replace(dataset, notes=(*dataset.notes, note))
        if order != sorted(order):
            if unnamed := sites.keys() - named.keys():
                raise FreqsegError(
                    f"{comparison}, so the channel order of {min(unnamed)} is ambiguous. "
                    'Add a dataset.json with "channel_names" to it.'
                )
            cases = tuple(_reorder_channels(case, order) for case in dataset.cases)
            dataset = replace(dataset, cases=cases, channel_names=expected)
        matched[site] = dataset
    # A site of greyscale images is read with three channels if another site's images are RGB.
    if {case.scan.channels for d in sites.values() for case in d.cases} == {None, 3}:
        for site, dataset in matched.items():
            cases = tuple(replace(case, scan=replace(case.scan, channels=3)) for case in dataset.cases)
            matched[site] = replace(dataset, cases=cases)
    return matched


def _find_channel_order(actual: Sequence[str], expected: Sequence[str]) -> list[int] | None:
    """Return the index in `actual` of each expected channel. A sole channel may differ in name."""
    actual, expected = ([normalize_name(name) for name in names] for names in (actual, expected))
    if actual == expected or len(actual) == len(expected) == 1:
        return list(range(len(actual)))
    if sorted(actual) != sorted(expected) or len(set(actual)) < len(actual):
        return None
    return [actual.index(name) for name in expected]


def _reorder_channels(case: Case, order: Sequence[int]) -> Case:
    current = case.channel_order or range(len(order))
    return replace(case, channel_order=tuple(current[index] for index in order))


def _get_background(dataset: Dataset) -> int:
    named = (value for value, name in dataset.label_names.items() if normalize_name(name) == "background")
    return next(named, 0)


def _get_class_keys(dataset: Dataset) -> dict[int, str]:
    """Return the normalised name of each foreground value that is matched by name."""
    by_value = {_get_background(dataset), *dataset.merged_values}
    return {
        value: normalize_name(name)
        for value, name in sorted(dataset.label_names.items())
        if value not in by_value and not is_placeholder_name(name)
    }


def _format_classes(dataset: Dataset) -> str:
    return ", ".join(f"{dataset.label_names[value]} ({value})" for value in _get_class_keys(dataset))


def _assign_class_values(datasets: Collection[Dataset], background: int) -> dict[str, int]:
    """Give each class name its value in the first data set that names it, or else an undeclared value."""
    declared = {background, *(value for dataset in datasets for value in dataset.label_names)}
    unused_values = (value for value in count(1) if value not in declared)
    values: dict[str, int] = {}
    for dataset in datasets:
        for value, key in _get_class_keys(dataset).items():
            if key not in values:
                values[key] = next(unused_values) if value in (background, *values.values()) else value
    return values


def _match_classes(sites: Mapping[str, Dataset]) -> dict[str, Dataset]:
    _validate_regions(sites)
    label_mapping = tuple(dict.fromkeys(pair for d in sites.values() for pair in d.label_mapping))
    background = _get_background(next(iter(sites.values())))
    values = _assign_class_values(sites.values(), background)
    ignore_labels = {dataset.ignore_label for dataset in sites.values()}
    ignore_label = ignore_labels.pop() if len(ignore_labels) == 1 else SHARED_IGNORE_LABEL
    class_names = {
        values[key]: dataset.label_names[value]
        for dataset in reversed(list(sites.values()))
        for value, key in _get_class_keys(dataset).items()
    }
    _validate_unnamed_classes(sites, values)
    matched = {}
    for site, dataset in sites.items():
        keys = _get_class_keys(dataset)
        mapping = {value: values[key] for value, key in keys.items()}
        if dataset.label_names:
            mapping[_get_background(dataset)] = background
        label_names = {
            (target := mapping.get(value, value)): class_names.get(target, name)
            for value, name in dataset.label_names.items()
        }
        if dataset.ignore_label is not None and ignore_label is not None:
            mapping[dataset.ignore_label] = ignore_label
            dataset = replace(dataset, ignore_label=ignore_label)
        unlabelled = tuple(sorted(class_names.keys() - label_names.keys())) if keys else ()
        notes = dataset.notes
        labelled_keys = {"background", *(_map_class(name, label_mapping) for name in keys.values())}
        unlabelled_names = (class_names[value] for value in unlabelled)
        if missing := ", ".join(
            n for n in unlabelled_names if _map_class(n, label_mapping) not in labelled_keys
        ):
            notes += (f"{site} does not label {missing}. Classes are matched by name across data sets.",)
        cases = tuple(replace(c.remap_values(mapping), unlabelled_values=unlabelled) for c in dataset.cases)
        matched[site] = replace(
            dataset, cases=cases, label_names=label_names, notes=notes, label_mapping=label_mapping
        )
    return matched


def _map_class(name: str, label_mapping: LabelMapping) -> ClassId:
    """Return the key of the class that a rule by name turns `name` into."""
    return get_class_key(select_rules(label_mapping).get(get_class_key(name), name))


def _validate_regions(sites: Mapping[str, Dataset]) -> None:
    regions = {
        site: {normalize_name(name): set(values) for name, values in dataset.regions.items()}
        for site, dataset in sites.items()
    }
    first_site = next(iter(sites))
    for site in sites:
        if regions[site] != regions[first_site]:
            raise FreqsegError(
                f"{site} defines the regions {sites[site].regions}, and {first_site} defines "
                f'{sites[first_site].regions}. Give both the same "labels" in dataset.json.'
            )


def _validate_unnamed_classes(sites: Mapping[str, Dataset], values: Mapping[str, int]) -> None:
    """Raise if a site is matched by value while the sites that name their classes disagree on the values."""
    unnamed = [site for site, dataset in sites.items() if not _get_class_keys(dataset)]
    named = {site: dataset for site, dataset in sites.items() if site not in unnamed}
    class_keys = [item for dataset in named.values() for item in _get_class_keys(dataset).items()]
    if unnamed and len(values) > 1 and any(values[key] != value for value, key in class_keys):
        numberings = "; ".join(f"{site} has {_format_classes(dataset)}" for site, dataset in named.items())
        raise FreqsegError(
            f"{unnamed[0]} does not name its classes, and the other data sets number theirs differently: "
            f'{numberings}. Add a dataset.json with "labels" to {unnamed[0]}.'
        )
