import json
from functools import partial

import numpy as np
import pytest

import freqseg
from freqseg import FreqsegError, FreqsegWarning
from freqseg.runs.cross_validation import create_fold_request
from freqseg.runs.custom_parts import CustomParts
from freqseg.runs.directory import RunDirectory
from freqseg.runs.request import TrainingRequest

train = partial(freqseg.train, report=False, device="cpu")
SETTINGS = {"data.batch": 2, "network.width": 0.25}


def test_interrupted_cross_validation_resumes_and_scores_every_case(small_sites, tmp_path, step_recorder):
    data, run = small_sites["source"], tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(data, run, steps=2, folds=3, settings=SETTINGS, callback=step_recorder(3))
    with pytest.raises(FreqsegError, match="--resume"):
        train(data, run, steps=2, folds=3)
    with pytest.raises(FreqsegError, match="folds was 3 and is now 2"):
        train(data, run, folds=2, resume=True)
    with pytest.warns(FreqsegWarning, match="fold-0 is already finished"):
        ensemble = train(data, run, resume=True)

    train(data, tmp_path / "single", steps=2, settings=SETTINGS | {"split.folds": 3, "split.fold": 2})
    assert (run / "fold-2/model.safetensors").read_bytes() == (
        tmp_path / "single/model.safetensors"
    ).read_bytes()
    fold_cases = [
        case for path in run.glob("fold-*/validation.json") for case in json.loads(path.read_text())["cases"]
    ]
    pooled_cases = json.loads((run / "validation.json").read_text())["cases"]
    assert len(pooled_cases) == 5
    assert {c["case"]: c["dice"] for c in pooled_cases} == {c["case"]: c["dice"] for c in fold_cases}
    image = freqseg.read_image(next((data / "images").iterdir()))
    expected = freqseg.load(*(RunDirectory(run).get_fold(index).path for index in range(3)), device="cpu")
    np.testing.assert_array_equal(
        ensemble.segment(image).probabilities(), expected.segment(image).probabilities()
    )


@pytest.mark.parametrize(("minutes", "expected"), [(6, 1.5), (None, 2.5)])
def test_folds_divide_the_minutes(minutes, expected):
    request = TrainingRequest.from_arguments(
        "data", CustomParts(), None, None, minutes=minutes, steps=None, seed=None
    )
    assert create_fold_request(request, 4, 1).settings["train.minutes"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, ">= 2"),
        ({"folds": 6}, "5 patients"),
        ({"folds": 2, "settings": {"split.validation": 0.2}}, "split.validation"),
    ],
)
def test_invalid_cross_validation_leaves_no_directory(small_sites, tmp_path, options, message):
    with pytest.raises(FreqsegError, match=message):
        train(small_sites["source"], tmp_path / "run", steps=1, **options)
    assert not (tmp_path / "run").exists()
