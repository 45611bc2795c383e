from dataclasses import replace

import numpy as np
import pytest
from pydantic import TypeAdapter

from freqseg import FreqsegError
from freqseg.data.labels import IGNORE_INDEX, LabelSpec, Region
from freqseg.data.mapping import parse_label_mapping, select_rules
from freqseg.data.matching import match_labels

EXCLUSIVE = LabelSpec((0, 10, 205), ("background", "liver", "spleen"), ignore=7)
NESTED = LabelSpec(
    (0, 1, 2),
    ("background", "whole", "whole + core"),
    regions=(Region("whole", (1, 2)), Region("core", (2,))),
)


def test_encode_and_decode_convert_between_values_and_indices():
    assert EXCLUSIVE.encode(np.int32([205, 7, 0, 10])).tolist() == [2, IGNORE_INDEX, 0, 1]
    assert EXCLUSIVE.decode(np.array([2, 0])).tolist() == [205, 0]
    with pytest.raises(FreqsegError, match="values 3"):
        EXCLUSIVE.encode(np.uint8([3]))


def test_channels_follow_classes_or_regions():
    assert (EXCLUSIVE.activation, NESTED.activation) == ("softmax", "sigmoid")
    assert np.array_equal(EXCLUSIVE.membership, np.eye(3))
    assert NESTED.membership.tolist() == [[False, False], [True, False], [True, True]]
    assert NESTED.class_values == {"background": [0], "whole": [1, 2], "core": [2]}


def test_unlabelled_class_invalidates_its_channel_and_the_softmax_background():
    assert EXCLUSIVE.compute_channel_validity([]).all()
    assert EXCLUSIVE.compute_channel_validity([205]).tolist() == [False, True, False]
    assert NESTED.compute_channel_validity([2]).tolist() == [True, False]
    assert list(EXCLUSIVE.select_labelled_classes([205])) == [10]


def test_voxel_in_several_regions_is_encoded_as_the_innermost():
    reordered = replace(NESTED, regions=NESTED.regions[::-1], ignore=9)
    assert reordered.class_names == ("background", "core", "whole")
    assert reordered.encode_classes(np.uint8([0, 1, 2, 9])).tolist() == [0, 2, 1, IGNORE_INDEX]


def test_unlabelled_class_is_removed_from_a_prediction():
    assert EXCLUSIVE.remove_unlabelled_classes(np.uint8([0, 1, 2]), [10]).tolist() == [0, 0, 2]
    assert NESTED.remove_unlabelled_classes(np.uint8([0, 1, 2]), [2]).tolist() == [0, 1, 1]


def test_serialisation_round_trips_and_accepts_the_original_fields():
    adapter = TypeAdapter(LabelSpec)
    assert adapter.validate_json(adapter.dump_json(NESTED)) == NESTED
    stored = {"values": [0, 10, 205], "names": ["background", "liver", "spleen"], "ignore": 7}
    assert adapter.validate_python(stored) == EXCLUSIVE
    with pytest.raises(ValueError, match="region 'x'"):
        adapter.validate_python(stored | {"regions": [{"name": "x", "values": [3]}]})


def test_model_and_dataset_classes_are_matched_by_name_or_binary_style():
    swapped = LabelSpec((0, 1, 2), ("background", "Spleen", "Liver"), ignore=3)
    assert match_labels(EXCLUSIVE, swapped).merges == [{}, {1: 205, 2: 10, 3: 7}]
    ones, whites = (LabelSpec((0, value), ("background", str(value))) for value in (1, 255))
    assert match_labels(ones, whites).merges == [{}, {255: 1}]
    assert match_labels(NESTED, NESTED).labels == NESTED
    with pytest.raises(FreqsegError, match="liver, spleen"):
        match_labels(EXCLUSIVE, NESTED)


def test_mapping_accepts_names_values_colours_and_sides():
    mapping = parse_label_mapping(["Left Lung = lung", "-1=ignore", "#FF0000=2", "predicted:3=4"])
    assert select_rules(mapping) == {"leftlung": "lung", -1: "ignore", 0x1FF0000: 2}
    assert select_rules(mapping, "predicted")[3] == 4


@pytest.mark.parametrize("rules", [["liver"], ["=1"], ["1="], ["1=*"], ["a=b", "A=c"]])
def test_malformed_mapping_raises(rules):
    with pytest.raises(FreqsegError, match="--map"):
        parse_label_mapping(rules)
