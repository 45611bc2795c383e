"""A study's sites, read and checked before any run starts."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from freqseg.data.cases import Case, Dataset
from freqseg.data.checks import check_dataset
from freqseg.data.grouping import ImageIdentity, group_cases, identify_image
from freqseg.data.labels import LabelSpec
from freqseg.data.layouts import find_dataset
from freqseg.data.mapping import LabelMapping
from freqseg.data.matching import match_labels
from freqseg.data.pooling import align_dataset, pool_datasets
from freqseg.errors import FreqsegError, emit_warning
from freqseg.io import Image
from freqseg.io.names import format_names
from freqseg.studies.digests import hash_values
from freqseg.studies.schema import Site


class CaseSummary(NamedTuple):
    case: Case
    image_digest: str
    label_digest: str
    label_values: tuple[int, ...]
    identity: ImageIdentity


@dataclass(frozen=True)
class Cohort:
    """The checked cases of one site, or of several pooled sites. `summaries` is by case name."""

    dataset: Dataset
    labels: LabelSpec
    summaries: dict[str, CaseSummary]
    max_voxel_count: int

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        def measure_case(case: Case, image: Image, label: np.ndarray | None) -> tuple[int, ImageIdentity]:
            return image.array.size, identify_image(image)

        result = check_dataset(dataset, measure_case)
        result.raise_problems()
        for note in result.notes:
            emit_warning(note)
        voxel_counts, identities = zip(*result.measurements, strict=True)
        columns = result.cases, result.digests, result.label_digests, result.values, identities
        summaries = {row[0].name: CaseSummary(*row) for row in zip(*columns, strict=True)}
        return cls(result.dataset, result.label_spec, summaries, max(voxel_counts))

    @cached_property
    def patients(self) -> dict[str, Hashable]:
        """For each case name, a value that identifies its patient across cohorts. It must not be stored."""
        first_cases: dict[int, Case] = {}
        summaries = list(self.summaries.values())
        return {
            summary.case.name: first_cases.setdefault(group, summary.case).patient_key
            for summary, group in zip(summaries, _group_cases(summaries), strict=True)
        }

    @cached_property
    def key(self) -> str:
        """A hash of the cases' content and metadata, which does not change when the data set moves."""
        summaries, labels = list(self.summaries.values()), self.labels
        cases = [
            (s.case.name, s.image_digest, s.label_digest, s.case.split, s.case.unlabelled_values, group)
            for s, group in zip(summaries, _group_cases(summaries), strict=True)
        ]
        return hash_values(
            cases, self.dataset.channel_names, labels.ignore, list(labels.class_values.items())
        )


def _group_cases(summaries: Sequence[CaseSummary]) -> list[int]:
    """Return a group index for each case. Cases with the same patient or image are in one group."""
    cases, image_digests, _, label_values, identities = zip(*summaries, strict=True)
    cases_without_split = [replace(case, split=None) for case in cases]
    return group_cases(cases_without_split, identities, image_digests, label_values)[0].tolist()


class SiteReader:
    """Reads each combination of sites once. `paths` has the location of each of `sites`."""

    def __init__(
        self, sites: Mapping[str, Site], paths: Mapping[str, Path], label_mapping: LabelMapping
    ) -> None:
        self.sites, self.paths, self.label_mapping = sites, paths, label_mapping
        self._training: dict[Hashable, Cohort] = {}
        self._tests: dict[Hashable, Cohort] = {}

    def read_training(self, names: tuple[str, ...], label_directories: tuple[str, ...] = ()) -> Cohort:
        """Pool the sites `names`, without the rows that their CSV marks as `test`."""
        if (names, label_directories) not in self._training:
            datasets = {name: self._find_site(name, ("train", "val"), label_directories) for name in names}
            self._training[names, label_directories] = Cohort.from_dataset(pool_datasets(datasets))
        return self._training[names, label_directories]

    def read_test(self, name: str, training_names: tuple[str, ...]) -> Cohort:
        """Return the site `name` in the channel order and class values of the training sites.

        All its rows are used, unless its CSV is also a training site: then only those marked `test` are.
        """
        if (name, training_names) not in self._tests:
            source = self.read_training(training_names)
            is_shared = self.paths[name].resolve() in {
                self.paths[other].resolve() for other in training_names
            }
            dataset = self._find_site(name, ("test",) if is_shared else ())
            cohort = Cohort.from_dataset(align_dataset(dataset, source.dataset))
            _validate_test_site(name, cohort, source)
            self._tests[name, training_names] = cohort
        return self._tests[name, training_names]

    def _find_site(
        self, name: str, default_splits: Sequence[str], label_directories: Sequence[str] = ()
    ) -> Dataset:
        site, path = self.sites[name], self.paths[name]
        if not path.exists():
            raise FreqsegError(f"the site {name!r} is not at {path}. Give --data DIR, or --site {name}=PATH.")
        directories: Sequence[str | None] = label_directories or [site.labels]
        dataset, *other_datasets = (
            find_dataset(path.absolute(), merge=site.merge, labels=directory) for directory in directories
        )
        cases = _select_cases(name, site, dataset, default_splits)
        # The patients alternate between the label directories, as if several raters had divided the work.
        raters = [{case.name: case for case in rater.cases} for rater in (dataset, *other_datasets)]
        indices = {key: index for index, key in enumerate(dict.fromkeys(case.patient_key for case in cases))}
        for position, case in enumerate(cases):
            rater_case = raters[indices[case.patient_key] % len(raters)].get(case.name, case)
            cases[position] = replace(rater_case, split=case.split)
        problems = dict.fromkeys(
            problem for rater in (dataset, *other_datasets) for problem in rater.problems
        )
        return replace(
            dataset, cases=tuple(cases), problems=tuple(problems), label_mapping=self.label_mapping
        )


def _select_cases(name: str, site: Site, dataset: Dataset, default_splits: Sequence[str]) -> list[Case]:
    cases = sorted(dataset.cases, key=lambda case: case.name)
    if splits := site.split or (default_splits if any(case.split == "test" for case in cases) else ()):
        cases = [case for case in cases if (case.split or "train") in splits]
        if not cases and not dataset.problems:
            raise FreqsegError(
                f"the site {name!r} has no row with the split {' or '.join(splits)}. Set its split."
            )
    if site.split:  # Rows that the study selects explicitly may be trained on.
        has_validation = "val" in site.split and len(site.split) > 1
        cases = [replace(c, split="val" if has_validation and c.split == "val" else None) for c in cases]
    for count, selection in ((site.first, slice(site.first)), (site.last, slice(-(site.last or 0), None))):
        if count and count > len(cases):
            raise FreqsegError(
                f"the site {name!r} has {len(cases)} cases, so first and last cannot be {count}."
            )
        cases = cases[selection]
    return cases


def _validate_test_site(name: str, test: Cohort, source: Cohort) -> None:
    test_summaries = [
        s._replace(case=replace(s.case, site=f"test {s.case.site}")) for s in test.summaries.values()
    ]
    groups = _group_cases([*source.summaries.values(), *test_summaries])
    source_groups, test_groups = set(groups[: len(source.summaries)]), groups[len(source.summaries) :]
    if shared := [
        case for case, group in zip(test.summaries, test_groups, strict=True) if group in source_groups
    ]:
        raise FreqsegError(
            f"the test site {name!r} shares patients or images with its training data "
            f"({format_names(shared)}). Remove those cases from one of them. If two hospitals use the same "
            "ID for different patients, add a prefix to the IDs of one."
        )
    try:
        match = match_labels(source.labels, test.labels)
    except FreqsegError as error:
        raise FreqsegError(f"the test site {name!r} does not match its training data. {error}") from error
    source_classes, test_classes = match.present_classes
    if unknown_classes := test_classes - source_classes:
        raise FreqsegError(
            f"the test site {name!r} has the classes {match.format_classes(unknown_classes)}, but its "
            f"training data only {match.format_classes(source_classes)}. Make them agree, with "
            'merge = { 2 = 1 } on a site, or map = { NAME = "background" } at the top of the file.'
        )
