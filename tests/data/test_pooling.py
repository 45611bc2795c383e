import json

import numpy as np
import pytest
from PIL import Image

from freqseg.data.cases import load_case
from freqseg.data.layouts import find_dataset
from freqseg.data.pooling import align_dataset, pool_datasets
from freqseg.errors import FreqsegError

INTENSITIES = {"t2": 10, "adc": 20, "dwi": 30, "ct": 40, "flair": 50}


@pytest.fixture
def create_site(tmp_path):
    """Create a one-case nnU-Net data set. Row `i` of its label holds the `i`-th value of `labels`."""

    def create(name, labels=None, channels=("T2",), values=(1,), merge=None):
        root = tmp_path / name
        (root / "imagesTr").mkdir(parents=True)
        (root / "labelsTr").mkdir()
        for index, channel in enumerate(channels):
            pixels = np.full((6, 5), INTENSITIES[channel.lower()], np.uint8)
            Image.fromarray(pixels).save(root / f"imagesTr/Case00_{index:04}.png")
        label = np.zeros((6, 5), np.uint8)
        for row, value in enumerate(labels.values() if labels else values):
            label[row] = value
        Image.fromarray(label).save(root / "labelsTr/Case00.png")
        metadata = {"channel_names": dict(enumerate(channels))}
        if labels:
            metadata["labels"] = {"background": 0, **labels}
        (root / "dataset.json").write_text(json.dumps(metadata))
        return find_dataset(root, merge=merge)

    return create


def read_rows(case):
    return load_case(case)[1][:3, 0].tolist()


def test_single_dataset_is_unchanged(create_site):
    site = create_site("a")
    assert pool_datasets([site]) is site


def test_channels_are_matched_by_name(create_site):
    first = create_site("a", channels=("T2", "ADC", "DWI"))
    second = create_site("b", channels=("adc", "dwi", "T2"))
    pooled = pool_datasets([first, second])
    assert [case.name for case in pooled.cases] == ["a/Case00", "b/Case00"]
    assert pooled.channel_names == ("T2", "ADC", "DWI")
    for case in (*pooled.cases, *align_dataset(second, first).cases):
        assert load_case(case)[0].array[0, 0].tolist() == [10, 20, 30]


@pytest.mark.parametrize("channels", [("T2", "FLAIR"), ("T2",), ("T2", "ADC", "DWI")])
def test_different_channels_raise(create_site, channels):
    with pytest.raises(FreqsegError, match="matched by name"):
        pool_datasets([create_site("a", channels=("T2", "ADC")), create_site("b", channels=channels)])


def test_conflicting_single_channel_name_is_dropped(create_site):
    pooled = pool_datasets([create_site("a", channels=("CT",)), create_site("b")])
    assert pooled.channel_names == ()


def test_classes_are_matched_by_name(create_site):
    first = create_site("a", {"liver": 1, "left_kidney": 2})
    second = create_site("b", {"Left Kidney": 1, "spleen": 2})
    pooled = pool_datasets([first, second])
    assert pooled.label_names == {0: "background", 1: "liver", 2: "left_kidney", 3: "spleen"}
    assert [read_rows(case) for case in pooled.cases] == [[1, 2, 0], [2, 3, 0]]
    assert [case.unlabelled_values for case in pooled.cases] == [(3,), (1,)]
    assert read_rows(align_dataset(second, first).cases[0]) == [2, 3, 0]


@pytest.mark.parametrize("order", [1, -1])
def test_ignore_label_of_one_site_does_not_hide_a_class_of_another(create_site, order):
    sites = [create_site("a", {"liver": 1, "ignore": 2}), create_site("b", values=(1, 2))]
    pooled = pool_datasets(sites[::order])
    assert [read_rows(case) for case in pooled.cases][::order] == [[1, pooled.ignore_label, 0], [1, 2, 0]]
    assert pooled.ignore_label not in (None, 0, 1, 2)


def test_unnamed_classes_raise_if_named_sites_disagree(create_site):
    sites = [create_site("a", {"liver": 1, "spleen": 2}), create_site("b", {"spleen": 1, "liver": 2})]
    with pytest.raises(FreqsegError, match="c does not name its classes"):
        pool_datasets([*sites, create_site("c")])


def test_merged_and_placeholder_classes_are_matched_by_value(create_site):
    zones = create_site("a", {"PZ": 1, "TZ": 2}, merge={2: 1})
    gland = create_site("b", {"prostate": 1})
    pooled = pool_datasets([zones, gland, create_site("c", {"Segment_1": 1})])
    assert [read_rows(case) for case in pooled.cases] == [[1, 1, 0], [1, 0, 0], [1, 0, 0]]
    assert pooled.label_names == {0: "background", 1: "prostate"}
    assert read_rows(align_dataset(gland, zones).cases[0]) == [1, 0, 0]


def test_test_site_without_a_common_class_raises(create_site):
    with pytest.raises(FreqsegError, match=r"gland \(1\).*prostate \(1\)"):
        align_dataset(create_site("a", {"gland": 1}), create_site("b", {"prostate": 1}))


def test_only_stated_patient_ids_are_global(create_site, tmp_path):
    inferred = pool_datasets([create_site("a"), create_site("b")])
    assert len({case.patient_key for case in inferred.cases}) == 2
    for site in "ab":
        row = "imagesTr/Case00_0000.png,labelsTr/Case00.png,MRN-1"
        (tmp_path / site / "cases.csv").write_text(f"image,label,patient\n{row}\n")
    stated = pool_datasets([find_dataset(tmp_path / site / "cases.csv") for site in "ab"])
    assert len({case.patient_key for case in stated.cases}) == 1
