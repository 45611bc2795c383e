import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import freqseg
from freqseg.errors import FreqsegError, FreqsegWarning


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_masks(directory, lengths, second_class_length=0):
    """Write a bar of each length. Returns its Dice against a bar of 20 pixels."""
    Path(directory).mkdir()
    for name, length in zip("abcdef", lengths, strict=False):
        mask = np.zeros((24, 24), np.uint8)
        mask[2:6, 2 : 2 + length], mask[10:14, 2 : 2 + second_class_length] = 1, 2
        Image.fromarray(mask).save(f"{directory}/{name}.png")
    return 2 * np.array(lengths) / (np.array(lengths) + 20)


def test_single_seed_equals_the_paired_t_test():
    write_masks("labels", [20] * 5)
    dice_a, dice_b = write_masks("a", [10, 12, 9, 15, 11]), write_masks("b", [14, 15, 14, 17, 18])
    expected = stats.ttest_rel(dice_b, dice_a)
    comparison = freqseg.compare_masks("a", "b", "labels")
    comparison.save("comparison.json")
    content = json.loads(Path("comparison.json").read_text())
    low, high = expected.confidence_interval()
    assert content["difference"]["dice"] == pytest.approx(
        {"mean": (dice_b - dice_a).mean(), "low": low, "high": high, "p_value": expected.pvalue}
    )
    assert content["a"]["dice"] == pytest.approx(dice_a.mean())
    assert comparison.verdict.startswith("B has the higher Dice")
    assert comparison.difference["hd95"].find_better_side("hd95") == "B"
    assert freqseg.compare_masks("a", "a", "labels").verdict.startswith("These cases do not show")


def test_cases_of_one_patient_count_once_and_class_intervals_are_corrected():
    write_masks("labels", [20] * 6, 20)
    difference = write_masks("b", [14, 15, 14, 17, 18, 12], 20) - write_masks("a", [10] * 6, 20)
    rows = [f"labels/{name}.png,labels/{name}.png,{index // 2}" for index, name in enumerate("abcdef")]
    Path("cases.csv").write_text("\n".join(["image,label,patient", *rows]))
    Path("cases.dataset.json").write_text('{"labels": {"background": 0, "<b>": 1, "other": 2}}')
    comparison = freqseg.compare_masks("a", "b", "cases.csv")
    actual = comparison.classes["<b>"].difference["dice"]
    expected = stats.ttest_1samp(difference.reshape(3, 2).mean(1), 0).confidence_interval(0.975)
    assert comparison.patient_count == 3 and (actual.low, actual.high) == pytest.approx(expected)
    assert comparison.difference["dice"].mean == pytest.approx(difference.mean() / 2)
    comparison.save("comparison.html")
    assert "&lt;b&gt;" in Path("comparison.html").read_text()


def test_variation_between_seeds_widens_the_interval():
    write_masks("labels", [20] * 4)
    for name, length in (("a", 10), ("b0", 16), ("b1", 8), ("b2", 13)):
        write_masks(name, [length, length + 1] * 2)
    assert freqseg.compare_masks("a", "b0", "labels").difference["dice"].low > 0
    comparison = freqseg.compare_masks("a", ["b0", "b1", "b2"], "labels")
    assert comparison.seed_count == 3 and comparison.difference["dice"].low < 0
    with pytest.raises(FreqsegError, match="A has 2 directories and B has 3"):
        freqseg.compare_masks(["a", "a"], ["b0", "b1", "b2"], "labels")


def test_false_positive_on_one_side_counts_against_it():
    write_masks("labels", [20] * 3)
    write_masks("a", [20] * 3)
    write_masks("b", [20] * 3, 5)
    with pytest.warns(FreqsegWarning):
        assert freqseg.compare_masks("a", "b", "labels").difference["dice"].mean == -0.5


def test_models_that_name_a_class_differently_are_compared_on_it():
    write_masks("labels", [20])
    for directory, name, length in (("a", "1", 10), ("b", "gland", 20)):
        write_masks(directory, [length])
        manifest = {"classes": {"a.png": {"background": [0], name: [1]}}}
        Path(directory, ".freqseg-masks.json").write_text(json.dumps(manifest))
    with pytest.warns(FreqsegWarning, match="only one patient"):
        comparison = freqseg.compare_masks("a", "b", "labels")
    (dice,) = (scores.difference["dice"] for scores in comparison.classes.values())
    assert list(comparison.classes) == ["gland"] and (dice.mean, dice.low) == (pytest.approx(1 / 3), None)
