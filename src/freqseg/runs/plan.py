"""Everything that is decided before the first step, for a new run or a resumed one. Nothing is written."""

from dataclasses import dataclass
from math import prod

import torch

from freqseg.hardware import measure_flops
from freqseg.inference.card import read_metadata
from freqseg.inference.model import Model
from freqseg.networks.spec import ARCHITECTURES
from freqseg.runs import planner, sizing
from freqseg.runs.base_model import BaseRun
from freqseg.runs.base_plan import align_channels, derive_metadata, plan_fine_tuning
from freqseg.runs.base_weights import load_base_weights
from freqseg.runs.builders import build_model, load_pretrained_encoder
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.directory import RunDirectory
from freqseg.runs.model_metadata import build_metadata
from freqseg.runs.recipe import Recipe, Split, Train
from freqseg.runs.record import HeldOutCase, RunRecord
from freqseg.runs.request import TrainingRequest, find_pooled_dataset
from freqseg.runs.resume import ResumeError, validate_resumed_data, validate_resumed_settings
from freqseg.runs.settings import flatten_recipe, nest_keys
from freqseg.runs.unused_settings import describe_unused_settings
from freqseg.runs.warning_log import WarningLog
from freqseg.training.budget import Budget


@dataclass(frozen=True)
class RunPlan:
    """`model` has its initial weights. `step_count` is an estimate for a budget in minutes."""

    record: RunRecord
    analysis: DatasetAnalysis
    model: Model
    step_count: int | None
    warning_log: WarningLog
    base: BaseRun | None = None


def create_plan(
    request: TrainingRequest, device: torch.device, resumed: RunDirectory | None = None
) -> RunPlan:
    """Check the data and plan the run, or verify that `request` matches the run in `resumed`."""
    if resumed and resumed.record_file.exists():
        try:
            return _create_plan(request, device, resumed)
        except ResumeError:
            if resumed.has_progress():
                raise
            plan = _create_plan(request, device, None)
            plan.warning_log.emit("The run had saved no step, so it starts again with the current arguments.")
            return plan
    return _create_plan(request, device, None)


def _create_plan(request: TrainingRequest, device: torch.device, resumed: RunDirectory | None) -> RunPlan:
    record, base = resumed.read_record() if resumed else None, request.base
    settings = request.settings_with_budget
    if resumed and record:
        validate_resumed_settings(resumed, record, request)
        settings = flatten_recipe(record.recipe)
    label_mapping = record.label_mapping if record else request.label_mapping
    tables = nest_keys(settings)
    train_section = Train(**tables["train"])
    warning_log = WarningLog(record.warnings if record else ())
    with warning_log.capture():
        dataset = find_pooled_dataset(request.sources, label_mapping)
        warning_log.hide_directories(dataset)
        if base:
            base.move_to(device)
            dataset = align_channels(dataset, base.metadata)
        split = Split(**tables.get("split", {}))
        analysis = DatasetAnalysis.from_dataset(dataset, split, train_section.seed, base)
        for note in (*analysis.notes, *(base.model.warnings if base else ())):
            warning_log.emit(note)
        flop_budget = _measure_flop_budget(train_section, request.start_time, device)
        if resumed and record:
            validate_resumed_data(resumed, record, analysis)
        else:
            tier = sizing.select_tier(flop_budget) if flop_budget else sizing.TIER_FOR_STEPS[device.type]
            if base:
                recipe = plan_fine_tuning(base, analysis, tier, settings)
            else:
                recipe = planner.plan_recipe(analysis, dataset.channel_names, tier, settings)
            record = _create_record(recipe, analysis, base)
        # Saved weights need the stored preprocessing, which another version may have derived differently.
        if resumed and resumed.has_progress():
            metadata = read_metadata(resumed.path)
        elif base:
            metadata = derive_metadata(base.metadata, record.recipe, analysis.labels)
        else:
            metadata = build_metadata(
                record.recipe, analysis.fingerprint, analysis.labels, dataset.channel_names
            )
        model = build_model(record.recipe, metadata, request.parts, device)
        if base:  # Also on resuming: training ends by averaging with these weights.
            load_base_weights(model, base.model, record.recipe.data.patch)
        elif not (resumed and resumed.has_progress()):
            load_pretrained_encoder(record.recipe, model)
    for message in describe_unused_settings(
        flatten_recipe(record.recipe),
        request.explicit_settings,
        has_spacing=analysis.fingerprint.has_spacing,
        is_2d_data=analysis.fingerprint.slice_count == 1,
        has_base=base is not None,
    ):
        warning_log.emit(message)
    record = record.model_copy(
        update={"custom_parts": request.parts.get_names(), "label_mapping": label_mapping}
    )
    step_count = _estimate_step_count(record.recipe, flop_budget)
    return RunPlan(record, analysis, model, step_count, warning_log, base)


def _create_record(recipe: Recipe, analysis: DatasetAnalysis, base: BaseRun | None) -> RunRecord:
    inherited_images = base.record.trained_images if base and base.record else []
    return RunRecord(
        recipe=recipe,
        cases=analysis.digests,
        validation=[case.name for case in analysis.validation],
        held_out=[HeldOutCase(name=case.name, site=case.site) for case in analysis.validation],
        parent=base.model_hash if base else None,
        trained_images=sorted({*inherited_images, *analysis.trained_images}),
    )


def _measure_flop_budget(section: Train, start_time: float, device: torch.device) -> float | None:
    """Return the floating-point operations that a budget in minutes allows for training."""
    if not section.minutes:
        return None
    seconds = Budget(None, section.minutes, start_time).estimate_training_seconds()
    return seconds * sizing.EFFICIENCY[device.type] * measure_flops(device)


def _estimate_step_count(recipe: Recipe, flop_budget: float | None) -> int | None:
    network = recipe.network
    if not flop_budget or not ARCHITECTURES[network.name].has_planned_levels:
        return recipe.train.steps
    voxel_count = recipe.data.batch * prod(recipe.data.patch)
    step_flops = sizing.estimate_step_flops(voxel_count, network.widths, network.strides, network.kernels)
    return int(float(f"{flop_budget / (step_flops * network.width**2):.2g}"))
