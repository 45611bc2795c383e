"""Example slices with a run's masks, stored so that a study's page needs neither the data nor any code."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from freqseg.analysis.views import SliceStack, SliceView, compute_foreground_mask, select_even_indices
from freqseg.data.cases import Case, load_case
from freqseg.inference.model import Model
from freqseg.io.tensors import read_tensors, write_tensors
from freqseg.studies.sites import Cohort

EXAMPLE_COUNT = 2
CROP_MARGIN = 0.75
MAX_SIZE = 384  # Pixels along each axis.


def write_examples(path: Path, model: Model, cohort: Cohort, cases: Sequence[Case]) -> None:
    """The cases and slices depend only on the reference, so that they are the same for every variant."""
    cases = [case for case in cases if len(cohort.summaries[case.name].label_values) > 1] or cases
    tensors, descriptions = {}, []
    for number, index in enumerate(select_even_indices(len(cases), EXAMPLE_COUNT)):
        image, label = load_case(cases[index])
        predicted = model.metadata.labels.encode(model.segment(image).array)
        if cohort.labels == model.metadata.labels:
            predicted = cohort.labels.remove_unlabelled_classes(predicted, cases[index].unlabelled_values)
        view = SliceStack(image, cohort.labels.encode(label), predicted).select_largest_slice()
        view = view.crop_around(compute_foreground_mask(view.masks[0]), CROP_MARGIN)
        stride = -(-max(view.pixels.shape) // MAX_SIZE)
        planes = np.stack([(255 * view.pixels.mean(-1)).round(), *view.masks])[:, ::stride, ::stride]
        tensors[str(number)] = torch.from_numpy(planes.astype(np.uint8))
        descriptions.append([cases[index].name, view.spacing, view.edge_labels])
    write_tensors(path, tensors, {"format_version": 1, "cases": descriptions})


def read_examples(path: Path) -> dict[str, SliceView]:
    """Return, by case name, a view whose masks are the reference and the prediction."""
    tensors, details = read_tensors(path)
    views = {}
    for number, (name, spacing, edge_labels) in enumerate(details["cases"]):
        pixels, *masks = tensors[str(number)].numpy()
        views[name] = SliceView(pixels[..., None] / 255, tuple(masks), spacing, edge_labels)
    return views
