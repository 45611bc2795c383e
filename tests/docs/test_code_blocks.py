"""Every `python` and `sh` block of the manual runs. A block that needs real data or a cluster is `text`."""

import shutil
import sys
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import pydicom
import pytest
import torch
from torch import nn

from freqseg.runs.request import TrainingRequest
from freqseg.runs.settings import merge_settings

from .pacs_export import write_pacs_export
from .pages import DOCS, PAGES, REPOSITORY, find_code_blocks, get_page_id, run_page, run_shell_block

MAX_STEPS = 2
PACS_GUIDE = DOCS / "how-to/pacs-to-structure-sets.md"
NETWORK_GUIDE = DOCS / "how-to/test-your-network.md"  # tests/studies/test_parts.py runs it.
GENERIC_PAGES = [page for page in PAGES if find_code_blocks(page) and page not in (PACS_GUIDE, NETWORK_GUIDE)]

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="The blocks need a POSIX shell."),
    pytest.mark.filterwarnings("ignore::freqseg.FreqsegWarning"),
]


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(autouse=True)
def capped_training(monkeypatch):
    """Replaces each validated budget with MAX_STEPS, and omits the report that ends each run."""
    create_request = TrainingRequest.from_arguments

    def create_capped_request(*arguments, **options):
        request = create_request(*arguments, **options)
        return replace(request, settings=merge_settings(request.settings, {"train.steps": MAX_STEPS}))

    monkeypatch.setattr(TrainingRequest, "from_arguments", create_capped_request)
    monkeypatch.setattr("freqseg.api._write_report", lambda *_: None)
    monkeypatch.setattr("freqseg.cli.demo.CASES_PER_SITE", 3)
    monkeypatch.setattr("gc.freeze", lambda: None)


@pytest.mark.parametrize("page", GENERIC_PAGES, ids=get_page_id)
def test_blocks_run_without_error(page, small_sites, small_run):
    shutil.copytree(small_sites["source"], "my-hospital")
    shutil.copytree(small_sites["noisy"], "other-hospital")
    shutil.copytree(small_run, "run")
    run_page(page)


def test_pacs_guide_writes_a_structure_set_for_each_new_series(small_sites):
    write_pacs_export(small_sites["source"], Path("pacs-export"), "P")
    write_pacs_export(small_sites["noisy"], Path("new-patients"), "N")
    run_page(PACS_GUIDE)
    structure_sets = [pydicom.dcmread(path) for path in Path("contours/rtstruct").iterdir()]
    assert sorted(item.PatientID for item in structure_sets) == [f"N00{number}" for number in range(1, 6)]
    for structure_set in structure_sets:
        assert {roi.ROIName for roi in structure_set.StructureSetROISequence} == {"Prostate", "GTV_auto"}


def test_readme_python_blocks_compute_gradients():
    model = nn.Sequential(OrderedDict(encoder=nn.Conv2d(1, 4, 3, padding=1), head=nn.Conv2d(4, 2, 1)))
    images, target = torch.randn(2, 1, 32, 32), torch.randint(2, (2, 32, 32))
    namespace = run_page(REPOSITORY / "README.md", ["python"], model=model, images=images, target=target)
    assert all(parameter.grad is not None for parameter in namespace["model"].parameters())


@pytest.mark.parametrize(
    ("block", "expected_error"),
    [("false\ntrue", "non-zero"), ("freqseg train --unknown", "No such option")],
)
def test_failed_command_fails_its_block(block, expected_error):
    with pytest.raises(Exception, match=expected_error):
        run_shell_block(block)
