import csv
import json
from pathlib import Path

import pytest

import freqseg
from freqseg.data.synthetic import write_sites
from freqseg.studies.results import Results

MARKUP = "<img src=x onerror=alert(1)>$a_{$"
FORMULA = "=SUM(1+1)"


@pytest.fixture(scope="session")
def unsafe_names():
    return MARKUP, FORMULA


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), 6, seed=0, shape=(32, 32, 8))


@pytest.fixture(scope="session")
def manifest(sites) -> Path:
    """The source site with names that need escaping for every case and site."""
    source, rows = sites["source"], [("image", "label", "site", "patient")]
    for index, image in enumerate(sorted((source / "images").iterdir())):
        name = f"{(MARKUP, FORMULA)[index % 2]}{index}.nii.gz"
        for kind in ("images", "labels"):
            (source / kind / image.name).rename(source / kind / name)
        rows.append((f"images/{name}", f"labels/{name}", f"_{MARKUP}{index % 2}", f"secret{index}"))
    with (source / "cases.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return source / "cases.csv"


@pytest.fixture(scope="session")
def run(manifest, tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("runs") / "run"
    settings = {"split.validation": 0.5, "data.batch": 2, "loss.lrfs": 1e-4, "lrfs.start": 0.9}
    freqseg.train(manifest, directory, steps=80, settings=settings, tensorboard=True)
    return directory


@pytest.fixture(scope="session")
def study(tmp_path_factory) -> Path:
    def build_row(name, mean, weight=None):
        bounds = (mean - 0.83, mean - 0.77)
        difference = weight and {"mean": mean - 0.8, "seeds": 2, "interval": bounds, "uncorrected": bounds}
        cell = {"mean": mean, "sd_patients": 0.05, "sd_seeds": 0.01, "patients": 9, "by_seed": {0: mean}}
        cell["by_patient"] = {1: mean - 0.05, 2: mean + 0.05}
        return {
            **dict.fromkeys(["group", "group_family"], ""),
            **dict.fromkeys(["name", "variant"], name),
            "variant_family": "lrfs" if weight else name,
            "sweep": {"loss.lrfs": weight} if weight else {},
            "baseline": weight and MARKUP,
            "runs": [],
            "cells": {"dice": {"far": cell | {"difference": difference}}} if mean else {},
        }

    rows = [
        build_row(MARKUP, 0.8),
        build_row("high", 0.7, 0.1),
        build_row("low", 0.85, 0.01),
        build_row("unfinished", 0, 1.0),
    ]
    columns = [{"name": "far", "kind": "site", "units": "mm"}]
    results = Results(
        title=MARKUP,
        scale=None,
        metrics=["dice", "assd"],
        spread="patients",
        confidence=0.95,
        runs=4,
        finished=3,
        tables=[
            {"name": "task", "scale": None, "units": "mm", "columns": columns, "comparisons": 2, "rows": rows}
        ],
        failures=[{"run": "unfinished", "folder": "runs/3", "error": "It diverged."}],
        notes=[],
    )
    directory = tmp_path_factory.mktemp("study")
    (directory / "results.json").write_text(json.dumps(results.model_dump()))
    return directory
