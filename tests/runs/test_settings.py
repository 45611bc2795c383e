import re
from pathlib import Path

import pytest

from freqseg import FreqsegError
from freqseg.runs.recipe import Recipe
from freqseg.runs.settings import RECIPE_FIELDS, parse_assignment, resolve_settings


@pytest.mark.parametrize(
    ("key", "closest_key"),
    [
        ("loss.fourrier", "loss.fourier"),
        ("batch", "data.batch"),
        ("train.learning_rate", "optimizer.learning_rate"),
    ],
)
def test_unknown_key_is_rejected_with_a_suggestion(key, closest_key):
    with pytest.raises(FreqsegError, match=f"Did you mean '{closest_key}'"):
        resolve_settings(None, {key: 1})


@pytest.mark.parametrize(
    "invalid_settings",
    [{"data.batch": 0}, {"loss.dice": "much"}, {"train.minutes": float("nan")}, {"data.dims": 4}],
)
def test_invalid_value_is_named(invalid_settings):
    with pytest.raises(FreqsegError, match=next(iter(invalid_settings))):
        resolve_settings(None, invalid_settings)


def test_later_layers_take_precedence_and_replace_the_budget(tmp_path):
    text = 'base = "lrfs-unet"\r\n[train]\r\nsteps = 5\r\n[data]\r\nbatch = 4\r\n'
    (tmp_path / "custom.toml").write_bytes(text.encode("utf-8-sig"))
    settings = resolve_settings(
        tmp_path / "custom.toml", {"loss": {"lrfs": 0}}, {"train.minutes": 2, "train.seed": None}
    )
    assert "train.steps" not in settings
    expected = {"train.minutes": 2, "data.batch": 4, "loss.lrfs": 0, "network.name": "unet", "data.dims": 2}
    assert expected.items() <= settings.items()
    with pytest.raises(FreqsegError, match="not both"):
        resolve_settings(None, {"train.minutes": 2, "train.steps": 2})


@pytest.mark.parametrize(
    ("text", "value"), [("a=1e-2", 0.01), ("a = [1, 2]", [1, 2]), ("a=low", "low"), ("a=False", False)]
)
def test_parse_assignment(text, value):
    assert parse_assignment(text) == ("a", value)


def test_reference_page_lists_exactly_the_recipe_keys():
    page = (Path(__file__).parents[2] / "docs/reference/recipes.md").read_text(encoding="utf-8")
    cells = [line.split("|")[1] for line in page.splitlines() if line.startswith("| `")]
    assert {key for cell in cells for key in re.findall(r"`(\w+\.\w+)`", cell)} == set(RECIPE_FIELDS)


def test_recipe_file_is_migrated_or_rejected_by_its_format_version(tmp_path, monkeypatch):
    def rename_batch_key(table):
        return table | {"data": {"batch": table["data"]["batch_size"]}}

    monkeypatch.setattr(Recipe, "migrations", {1: rename_batch_key})
    monkeypatch.setattr(Recipe.model_fields["format_version"], "default", 2)
    path = tmp_path / "recipe.toml"
    path.write_text("format_version = 1\ndata.batch_size = 3\n")
    assert resolve_settings(path) == {"data.batch": 3}
    path.write_text("format_version = 99\n")
    with pytest.raises(FreqsegError, match="newer freqseg"):
        resolve_settings(path)
