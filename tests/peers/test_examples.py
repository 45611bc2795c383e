"""The examples that use other libraries."""

import pytest

from ..example_runner import run_example


@pytest.mark.parametrize("name", ["monai_network", "lightning_module"])
def test_example_learns_its_task(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert run_example(name, capsys, monkeypatch) > 0.85
