import warnings

import pytest
import tomli_w

import freqseg
from freqseg import FreqsegError, FreqsegWarning
from freqseg.errors import emit_warning
from freqseg.runs.settings import BUILT_IN_RECIPES, resolve_settings
from freqseg.runs.unused_settings import describe_unused_settings, get_explicit_settings

pytestmark = pytest.mark.filterwarnings("error::freqseg.FreqsegWarning")


def check_settings(recipe, *overrides):
    explicit_settings = get_explicit_settings(recipe, *overrides)
    for message in describe_unused_settings(resolve_settings(recipe, *overrides), explicit_settings):
        emit_warning(message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split.fold": 0}, "needs split.folds"),
        ({"loss.fourier": 1, "fourier": {"band": "full", "cutoff_mm": 8}}, "fourier.cutoff_mm"),
    ],
)
def test_meaningless_setting_is_rejected_before_reading_data(tmp_path, settings, message):
    with pytest.raises(FreqsegError, match=message):
        freqseg.train(tmp_path / "missing", tmp_path / "run", settings=settings)


@pytest.mark.parametrize(
    ("unused", "cause", "remedy"),
    [
        ({"fourier.divisor": 4}, {}, {"loss.fourier": 1}),
        ({"lrfs.start": 0.0}, {}, {"loss.lrfs": 1}),
        ({"loss.lrfs": 1}, {"lrfs.start": 1}, {"lrfs.start": 0.5}),
        ({"fourier.roll_off": 0.1}, {"loss.fourier": 1, "fourier.band": "full"}, {"fourier.band": "low"}),
        ({"split.validation": 0.2}, {"split.folds": 3}, None),
        ({"network.widths": [8]}, {"network.name": "unet"}, {"network.name": "fast-unet"}),
        ({"data.flatten_sigma": 8}, {"data.normalise": "ct"}, {"data.normalise": ["ct", "flatten"]}),
        ({"data.side": 64}, {"data.dims": 3, "data.spacing": [1, 1, 1]}, {"data.dims": 2}),
        ({"augment.frames": 0.5}, {"data.dims": 3}, {"data.dims": 2}),
        ({"augment.tilt": True}, {"data.dims": 2}, {"data.dims": 3}),
        ({"augment.elastic": 0.1}, {"augment.affine": 0}, {"augment.affine": 0.1}),
        ({"augment.noise_level": 0.1}, {"augment.noise": 0}, {"augment.noise": 0.1}),
        ({"optimizer.muon_rate": 0.1}, {"optimizer.name": "adam"}, {"optimizer.name": "muon"}),
        ({"optimizer.momentum": 0.5}, {}, {"optimizer.name": "sgd"}),
    ],
)
def test_unused_setting_warns_until_its_cause_is_removed(unused, cause, remedy):
    with pytest.warns(FreqsegWarning, match=f"^{next(iter(unused))} has no effect"):
        check_settings(None, unused, cause)
    check_settings(None, unused, cause | remedy if remedy else {})


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_built_in_values_do_not_warn_in_a_baseline(name, tmp_path):
    (tmp_path / "derived.toml").write_text(f'base = "{name}"\n')
    with warnings.catch_warnings(record=True, action="always") as caught:
        for recipe in (name, tmp_path / "derived.toml"):
            check_settings(recipe, {"loss.lrfs": 0, "loss.fourier": 0})
    assert not caught


@pytest.mark.parametrize("name", [None, "lrfs-unet"])
def test_stored_recipe_warns_only_of_edited_values(small_sites, tmp_path, name):
    settings = {"loss.lrfs": 0, "network.width": 0.125}
    recipe = freqseg.plan_training(small_sites["source"], steps=1, recipe=name, settings=settings)
    table, path = recipe.model_dump(exclude_none=True), tmp_path / "recipe.toml"
    path.write_text(tomli_w.dumps(table))
    assert freqseg.plan_training(small_sites["source"], recipe=path) == recipe
    table["fourier"]["divisor"] = 4
    path.write_text(tomli_w.dumps(table))
    with pytest.warns(FreqsegWarning, match="^fourier.divisor has no effect"):
        check_settings(path)


def test_setting_that_the_plan_makes_unused_warns(small_sites):
    with pytest.warns(
        FreqsegWarning, match="augment.frames has no effect on training, because data.dims is 3"
    ):
        freqseg.plan_training(small_sites["source"], steps=1, settings={"augment.frames": 0.5})


def test_full_band_drops_the_divisor_of_a_built_in_recipe(small_sites):
    settings = {"fourier.band": "full", "data.side": 32}
    recipe = freqseg.plan_training(small_sites["source"], steps=1, recipe="fourier-enet", settings=settings)
    assert recipe.fourier.band == "full"
