"""Constructors of the objects that a recipe describes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from freqseg.augment.spatial import SpatialAugment
from freqseg.augment.spectral import SpectralAugment
from freqseg.data.labels import IGNORE_INDEX
from freqseg.data.sampling import Sampler
from freqseg.data.store import PreparedCase
from freqseg.errors import FreqsegError
from freqseg.hardware import get_channels_last_format
from freqseg.inference.card import ModelCard
from freqseg.inference.custom_network import create_network
from freqseg.inference.model import Model
from freqseg.losses import BoundaryLoss, CrossEntropyLoss, DiceLoss, FourierLoss
from freqseg.networks.encoder_weights import find_encoder_weights, load_encoder_weights
from freqseg.regularizers import LRFS
from freqseg.runs.custom_parts import CustomParts
from freqseg.runs.recipe import BAND_SHAPE_OPTIONS, Recipe
from freqseg.training.batches import BatchGenerator
from freqseg.training.distributed import DistributedContext
from freqseg.training.objective import LossTerm, MaskedLossFunction, Objective
from freqseg.training.optimizers import Schedule, build_optimizers
from freqseg.training.trainer import Trainer

# For each key of `[loss]`: its constructor, from the recipe and the options that the labels determine, and
# whether its options refer to the working grid.
LOSS_TABLE: dict[str, tuple[Callable[[Recipe, dict[str, Any]], MaskedLossFunction], bool]] = {
    "dice": (lambda _, options: DiceLoss(**{"include_background": False} | options, smooth=1.0), False),
    "cross_entropy": (lambda _, options: CrossEntropyLoss(**options), False),
    "fourier": (lambda recipe, options: _build_fourier_loss(recipe, options), True),
    "boundary": (lambda recipe, options: BoundaryLoss(spacing=recipe.data.spacing, **options), True),
}


def build_model(recipe: Recipe, metadata: ModelCard, parts: CustomParts, device: torch.device) -> Model:
    """Return the untrained model. This seeds torch's global generator."""
    torch.manual_seed(recipe.train.seed)
    spec = metadata.network
    network = spec.build() if parts.network is None else create_network(parts.network, spec)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise FreqsegError("network has no parameter with requires_grad=True, so there is nothing to train.")
    if hasattr(network, "own_losses") and (metadata.labels.regions or metadata.labels.is_partial):
        cause = "some classes overlap" if metadata.labels.regions else "the data sets label different classes"
        raise FreqsegError(
            f"The network {spec.name!r} has its own losses, which need exclusive classes that every case "
            f"labels, but {cause}. Choose another network, or drop classes with --map NAME=background."
        )
    multiple = getattr(network, "multiple", (1,) * recipe.data.dims)
    for key, sizes in (("data.patch", recipe.data.patch), ("predict.window", recipe.predict.window)):
        if any(size % divisor for size, divisor in zip(sizes, multiple, strict=True)):
            raise FreqsegError(
                f"Recipe: {key} = {sizes} must be in multiples of {list(multiple)} for this network."
            )
    network.to(device, memory_format=get_channels_last_format(recipe.data.dims))  # type: ignore[call-overload]
    return Model(metadata, network, device)


def load_pretrained_encoder(recipe: Recipe, model: Model) -> None:
    """Give an untrained model's encoder its pretrained weights, if its architecture has one."""
    spec = model.metadata.network
    if spec.architecture.has_pretrained_encoder:
        path = find_encoder_weights(spec.encoder, recipe.network.weights)
        load_encoder_weights(model.network.get_submodule("encoder"), spec.encoder, spec.in_channels, path)


def build_objective(recipe: Recipe, model: Model, parts: CustomParts) -> Objective:
    network, class_count = model.network, model.metadata.network.classes
    terms = _build_loss_terms(recipe, model.metadata)
    custom_terms = parts.build_loss_terms(model.device, model.metadata.labels)
    if duplicates := terms.keys() & custom_terms.keys():
        name = min(duplicates)
        raise FreqsegError(
            f"losses[{name!r}] has the name of a built-in term. Rename it, or set loss.{name}=0."
        )
    terms |= custom_terms
    if not terms and not hasattr(network, "own_losses"):
        keys = ", ".join(f"loss.{name}" for name in LOSS_TABLE)
        raise FreqsegError(f"Recipe: no loss is left. Give one of {keys} a weight.")
    if not recipe.loss.lrfs:
        return Objective(network, class_count, terms)
    if not (layer := recipe.lrfs.layer or getattr(network, "tap", None)):
        raise FreqsegError(
            "Recipe: LRFS needs lrfs.layer, the name of the last layer of your network's encoder."
        )
    options = recipe.lrfs.model_dump(exclude={"layer", "start", "every"})
    lrfs = LRFS(network, layer, weight=recipe.loss.lrfs, **options)
    return Objective(network, class_count, terms, lrfs, recipe.lrfs.start, recipe.lrfs.every)


def build_trainer(
    recipe: Recipe,
    model: Model,
    objective: Objective,
    parts: CustomParts,
    cases: Sequence[PreparedCase],
    context: DistributedContext,
    has_base: bool = False,
) -> Trainer:
    data, augment, optimizer = recipe.data, recipe.augment, recipe.optimizer
    patch = (1, *data.patch)[-3:]
    spatial_options = augment.model_dump(include={"affine", "rotation", "tilt", "scale", "elastic", "mirror"})
    has_encoder = model.metadata.network.architecture.has_pretrained_encoder
    encoder = model.network.get_submodule("encoder") if has_encoder else None
    batch_generator = BatchGenerator(
        Sampler(cases, patch, data.foreground, data.labelled_slices),
        SpatialAugment(patch, (1.0, *data.spacing)[-3:], **spatial_options),
        SpectralAugment(**augment.model_dump(exclude={*spatial_options, "frames"})),
        augment.frames,
        data.batch,
        data.dims,
        model.metadata.labels,
        model.device,
        parts.build_augment(model.device),
    )
    return Trainer(
        model.network,
        batch_generator,
        objective,
        build_optimizers(
            model.network,
            encoder=encoder,
            **optimizer.model_dump(exclude={"schedule", "warmup", "clip_norm"}),
        ),
        Schedule(optimizer.schedule, optimizer.warmup),
        seed=recipe.train.seed,
        clip_norm=optimizer.clip_norm,
        context=context,
        find_unused_parameters=parts.network is not None,
        initial_fraction=recipe.finetune.base_fraction if has_base else 0,
    )


def _build_loss_terms(recipe: Recipe, metadata: ModelCard) -> dict[str, LossTerm]:
    options: dict[str, Any] = {"ignore_index": None if metadata.labels.ignore is None else IGNORE_INDEX}
    if metadata.labels.regions:  # Channel 0 is a region, not the background.
        options |= {"activation": "sigmoid", "include_background": True}
    terms = {
        name: LossTerm(build_loss(recipe, options), weight, needs_full_resolution)
        for name, (build_loss, needs_full_resolution) in LOSS_TABLE.items()
        if (weight := getattr(recipe.loss, name))
    }
    logits = torch.zeros(1, metadata.network.classes, *recipe.data.patch)
    for term in terms.values():  # An empty band raises here, before the run directory is written.
        term(logits, logits if metadata.labels.regions else logits[:, :1])
    return terms


def _build_fourier_loss(recipe: Recipe, label_options: dict[str, Any]) -> FourierLoss:
    fourier = recipe.fourier
    # `--recipe fourier-enet --set fourier.band=full` inherits a divisor, which no setting can remove.
    options = fourier.model_dump(exclude=set(BAND_SHAPE_OPTIONS) if fourier.band == "full" else None)
    has_cutoff_mm = options.get("cutoff_mm") or fourier.inner_cutoff_mm
    return FourierLoss(**options | label_options, spacing=recipe.data.spacing if has_cutoff_mm else None)
