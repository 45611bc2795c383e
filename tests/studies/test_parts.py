import shutil
import sys

import pytest

import freqseg
from freqseg.io.records import read_record
from freqseg.studies.results import Results

from ..docs.pages import DOCS, run_page

MODULE = """
from pathlib import Path
from torch import nn

Path(__file__).with_name("imported").touch()

def build(in_channels, classes, width=2):
    return nn.Sequential(nn.Conv2d(in_channels, width, 1), nn.Conv2d(width, classes, 1))

class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, logits, target):
        return logits.sum() * 0 + self.value

def erase(images, labels):
    Path(__file__).with_name("augmented").touch()
    return images * 0, labels
"""
VARIANT = """
[groups.small]
network = { path = "my_parts:build", arguments = { width = 5 } }
[variants.plain]
losses.constant = { path = "my_parts:Constant", weight = 0.5, arguments = { value = 3 } }
augment = "my_parts:erase"
"""
SECTIONS = {"header": "steps = 1\nseeds = [0]\nsettings.data.dims = 2", "task": "[tasks.t]\ntrain = 'A'"}


def test_import_paths_reach_training_and_an_edit_makes_the_run_stale(study_factory, tmp_path):
    (tmp_path / "my_parts.py").write_text(MODULE)
    study = study_factory(VARIANT, **SECTIONS)
    results = study.run()
    assert results.tables[0].rows[0].cost.parameters == (5 + 5) + (5 * 3 + 3)
    header, values = (study.plan.jobs[0].run_directory / "log.csv").read_text().splitlines()
    assert dict(zip(header.split(","), values.split(","), strict=True))["constant"] == "1.5"
    assert (tmp_path / "augmented").exists() and "my_parts" not in sys.modules

    (tmp_path / "imported").unlink()
    freqseg.report(tmp_path / "out").render_html()
    freqseg.report(study.plan.jobs[0].run_directory).render_html()
    assert study_factory(VARIANT, **SECTIONS, tables_only=True).tabulate().finished == 1
    assert not (tmp_path / "imported").exists()

    (tmp_path / "my_parts.py").write_text(MODULE.replace("+ self.value", "- self.value"))
    edited_study = study_factory(VARIANT, **SECTIONS)
    [stale_run] = edited_study.tabulator.find_stale_runs()
    assert (stale_run.run, stale_run.changed) == ("t / small: plain / seed 0", "code")
    (tmp_path / "my_parts.py").write_text(MODULE)
    assert "changed after the study started" in edited_study.run().failures[0].error


def test_sweeps_and_later_layers_override_parts(study_factory, tmp_path):
    (tmp_path / "my_parts.py").write_text(MODULE)
    sweep = "sweep = { losses.constant.weight = [1, 2], network.arguments.width = [7] }"
    *swept, built_in = study_factory(
        f"{VARIANT}{sweep}\n[variants.unet]\nsettings.network.name = 'unet'", **SECTIONS
    ).plan.jobs
    assert [(job.parts.losses["constant"].weight, job.parts.network.arguments) for job in swept] == [
        (1, {"width": 7}),
        (2, {"width": 7}),
    ]
    assert not built_in.parts.by_key


@pytest.mark.skipif(sys.platform == "win32", reason="The guide's blocks need a POSIX shell.")
def test_guide_runs_with_a_torchvision_network(data, tmp_path, monkeypatch):
    shutil.copytree(data / "source", tmp_path / "my-hospital")
    shutil.copytree(data / "noisy", tmp_path / "other-hospital")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = run_page(DOCS / "how-to/test-your-network.md")
    del sys.modules["my_models"]
    plain, fourier, lrfs = read_record(tmp_path / "my-study" / "results.json", Results).tables[0].rows
    assert fourier.loss_fractions["fourier"] > 0 and lrfs.loss_fractions["lrfs"] > 0
    assert plain.cost.parameters > 3e6 and lrfs.cells["dice"]["other"].difference.p_value is not None
    assert (tmp_path / "my-study" / "report.html").exists() and namespace["mask"].array.ndim == 3
