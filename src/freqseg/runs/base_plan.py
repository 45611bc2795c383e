"""The recipe and the metadata of a run that starts from a base model."""

from dataclasses import replace
from math import prod, sqrt

import numpy as np

from freqseg.data.cases import Dataset, load_case
from freqseg.data.fingerprint import Fingerprint
from freqseg.data.labels import LabelSpec
from freqseg.data.pooling import align_dataset
from freqseg.data.preprocess import Preprocessing
from freqseg.errors import FreqsegError, emit_warning
from freqseg.inference.card import ModelCard
from freqseg.networks.pretrained_unet import MAX_STRIDE
from freqseg.runs import planner, sizing
from freqseg.runs.base_model import BaseRun
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.encoder_plan import ENCODER_AUGMENTATION
from freqseg.runs.model_metadata import build_decoding, expand_methods
from freqseg.runs.recipe import Optimizer, Recipe
from freqseg.runs.settings import Settings, flatten_recipe

RATE_FACTOR = 0.3  # on the optimiser's default rates
RATE_KEYS = ("learning_rate", "muon_rate", "encoder_rate")
MAX_WHOLE_IMAGE_SIZE = 1.5 * sizing.TIERS[-1].view_size
MIN_DUPLICATE_DICE = 0.5
MAX_PROBE_CASE_COUNT = 2


def align_channels(dataset: Dataset, metadata: ModelCard) -> Dataset:
    """Return `dataset` with the model's channels: matched by name, and converted between grey and RGB."""
    channel_count = metadata.network.in_channels
    aligned = align_dataset(
        Dataset(dataset.root, dataset.cases, channel_names=dataset.channel_names),
        Dataset(dataset.root, (), channel_names=metadata.channel_names),
    )
    cases = tuple(
        replace(
            case,
            scan=replace(case.scan, channels=channel_count) if len(case.scan.paths) == 1 else case.scan,
            channel_order=aligned_case.channel_order,
        )
        for case, aligned_case in zip(dataset.cases, aligned.cases, strict=True)
    )
    notes = (*dataset.notes, *aligned.notes)
    return replace(dataset, cases=cases, channel_names=aligned.channel_names, notes=notes)


def plan_fine_tuning(
    base: BaseRun, analysis: DatasetAnalysis, tier: sizing.Tier, settings: Settings
) -> Recipe:
    """Return a recipe with the base model's network and preprocessing. Raise if `settings` changes them."""
    metadata, data = base.metadata, analysis.fingerprint
    _validate_data(metadata, data)
    fixed_settings = _get_fixed_settings(metadata)
    _validate_settings(settings, fixed_settings, data.channel_count)
    _validate_new_classes(base, analysis)
    data = _convert_units(data, metadata.preprocessing)
    defaults = _get_inherited_settings(base, data, tier)
    if len(analysis.labels.class_names) == len(metadata.labels.class_names):
        defaults |= _get_reduced_rates(settings)
    else:  # The base model has nothing to contribute to a new class, which needs the full rates.
        defaults |= {"finetune.base_fraction": 0.0}
        if data.has_lateral_classes and not data.has_free_orientation:
            defaults |= {"augment.mirror": False, "predict.mirror": False}
    return planner.plan_recipe(
        replace(analysis, fingerprint=data),
        metadata.channel_names,
        tier,
        defaults | settings | fixed_settings,
    )


def derive_metadata(base: ModelCard, recipe: Recipe, labels: LabelSpec) -> ModelCard:
    """Return the metadata before training. Whatever describes the base model's scores is left out."""
    return ModelCard(
        network=base.network.model_copy(update={"classes": len(labels.channels)}),
        preprocessing=base.preprocessing,
        labels=labels,
        decoding=build_decoding(recipe, labels),
        channel_names=base.channel_names,
    )


def _get_fixed_settings(metadata: ModelCard) -> Settings:
    preprocessing = metadata.preprocessing
    network = metadata.network.model_dump(
        mode="json", exclude={"in_channels", "classes", "background_channel"}
    )
    settings = {
        "data.dims": network.pop("dims"),
        "data.spacing": list(preprocessing.spacing),
        "data.normalise": [channel.method for channel in preprocessing.channels],
        "data.flatten_sigma": preprocessing.flatten_sigma,
        "data.keep_pixel_size": preprocessing.pixel_size is not None,
        "data.centre_crop": preprocessing.crop is not None,
        "data.side": None,
        "network.weights": None,
    }
    return settings | {f"network.{key}": value for key, value in network.items()}


def _validate_settings(settings: Settings, fixed_settings: Settings, channel_count: int) -> None:
    settings = dict(settings)
    if "data.normalise" in settings:
        settings["data.normalise"] = expand_methods(settings["data.normalise"], channel_count)
    if "data.spacing" in settings:  # It takes precedence, as in the base model's own recipe.toml.
        settings.pop("data.side", None)
    if changes := [
        f"{key} = {settings[key]}" + ("" if value is None else f" (the base model has {value})")
        for key, value in fixed_settings.items()
        if settings.get(key, value) != value
    ]:
        raise FreqsegError(
            "--from keeps the base model's network and preprocessing, so it cannot apply "
            f"{'; '.join(changes)}. Remove that from the settings, or train without --from."
        )


def _validate_data(metadata: ModelCard, data: Fingerprint) -> None:
    if data.channel_count != metadata.network.in_channels:
        raise FreqsegError(
            f"The scans have {data.channel_count} channel(s), but the base model takes "
            f"{metadata.network.in_channels}. Give the same channels as in its training, or omit --from."
        )
    if metadata.network.dims == 3 and data.slice_count == 1:
        raise FreqsegError("The images are 2-D, but the base model is 3-D. Give volumes, or omit --from.")


def _validate_new_classes(base: BaseRun, analysis: DatasetAnalysis) -> None:
    """Raise if a new class is where the base model predicts a class that the data does not label."""
    labels, base_labels = analysis.labels, base.metadata.labels
    base_count, names = len(base_labels.class_names), labels.class_names
    if len(names) == base_count:
        return
    emit_warning(f"The base model has no class {', '.join(names[base_count:])}, so the run adds it.")
    for case in [case for case in analysis.training if case.unlabelled_values][:MAX_PROBE_CASE_COUNT]:
        image, label = load_case(case)
        reference, predicted = labels.encode(label), base_labels.encode(base.model.segment(image).array)
        is_labelled = labels.compute_class_validity(case.unlabelled_values)
        for old in np.flatnonzero(~is_labelled[:base_count]).tolist():
            old_mask = base_labels.select_class(predicted, old)
            for new in range(base_count, len(names)):
                new_mask = labels.select_class(reference, new)
                if 2 * (old_mask & new_mask).sum() > MIN_DUPLICATE_DICE * (old_mask.sum() + new_mask.sum()):
                    raise FreqsegError(
                        f"In case {case.name}, the class {names[new]} is where the base model predicts "
                        f"{names[old]}, which the data does not label. If they are one class, pass "
                        f'--map "{names[new]}={names[old]}". Otherwise label both.'
                    )


def _convert_units(data: Fingerprint, preprocessing: Preprocessing) -> Fingerprint:
    """Return `data` in the model's unit of length, as `Preprocessing.get_spacing` converts each scan."""
    if preprocessing.has_spacing and data.has_spacing:
        return data
    factor = (
        preprocessing.pixel_size / sqrt(prod(data.spacing[1:]))
        if preprocessing.pixel_size
        else preprocessing.field_of_view / sqrt(prod(data.size[1:]))
    )
    chords = {index: factor * chord for index, chord in data.chords.items()}
    return replace(
        data, has_spacing=False, spacing=factor * data.spacing, size=factor * data.size, chords=chords
    )


def _get_inherited_settings(base: BaseRun, data: Fingerprint, tier: sizing.Tier) -> Settings:
    """Return the defaults that follow from the base model. A few cases are too few to plan them from."""
    metadata, decoding = base.metadata, base.metadata.decoding
    architecture, class_keys = metadata.network.architecture, list(metadata.labels.foreground_classes)
    settings: Settings = {
        "augment.mirror": decoding.mirror,
        "predict.mirror": decoding.mirror,
        "predict.overlap": decoding.overlap,
        "predict.window": list(decoding.window),
        "predict.single_part": [class_keys[index - 1] for index in decoding.single_part],
    }
    if not architecture.accepts_any_size:
        settings["data.patch"] = list(decoding.window)
    elif architecture.has_pretrained_encoder:
        settings |= {f"augment.{key}": value for key, value in ENCODER_AUGMENTATION.items()}
        shape = data.size[1:] / metadata.preprocessing.spacing
        if shape.max() <= MAX_WHOLE_IMAGE_SIZE:
            settings["data.patch"] = [MAX_STRIDE * max(2, round(size / MAX_STRIDE)) for size in shape]
    if base.record:
        has_custom_losses = any(key.startswith("losses.") for key in base.record.custom_parts)
        sections = ("augment.",) if has_custom_losses else ("augment.", "loss.", "fourier.", "lrfs.")
        stored = flatten_recipe(base.record.recipe)
        settings |= {k: v for k, v in stored.items() if k.startswith(sections) and v is not None}
        if architecture.has_pretrained_encoder or prod(stored["data.patch"]) <= tier.voxels:
            settings["data.patch"] = stored["data.patch"]
    return settings


def _get_reduced_rates(settings: Settings) -> Settings:
    defaults = Optimizer.model_validate({"name": settings.get("optimizer.name", "muon")})
    return {f"optimizer.{key}": round(RATE_FACTOR * getattr(defaults, key), 9) for key in RATE_KEYS}
