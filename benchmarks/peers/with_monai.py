"""Jobs that use MONAI: `with_monai.py JOB ARGUMENTS_AS_JSON` prints the job's seconds.

They use MONAI's fastest settings: data cached on the device without metadata, bfloat16 if supported,
channels-last, fused Adam, and no resampling of samples that are not warped.
"""

import json
import math
import sys
import time
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai import data as monai_data
from monai import metrics
from monai import transforms as t
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from safetensors.torch import load_file, save_file

WARMUP_STEP_COUNT = 5
KEYS = ["image", "label"]
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def create_autocast(device: str, enabled: bool = True) -> torch.autocast:
    has_bfloat16 = (
        torch.cuda.is_bf16_supported(False) if device == "cuda" else torch.cpu._is_avx512_bf16_supported()
    )
    return torch.autocast(device, torch.bfloat16, enabled=enabled and has_bfloat16)


def build_resunet(dims: int, class_count: int, device: str, layout: torch.memory_format) -> torch.nn.Module:
    network = UNet(dims, 1, class_count, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)
    return network.to(device, memory_format=layout)


def build_loading_transforms(keys: list[str], grid: dict) -> list:
    """Convert to slices, rows and columns at the working spacing. A 2-D grid keeps its slices."""
    transforms = [
        t.LoadImaged(keys, ensure_channel_first=True),
        t.Orientationd(keys, "SAR", labels=None),
        t.Spacingd(
            keys, (-1, *grid["spacing"])[-3:], mode=["bilinear", "nearest"][: len(keys)], dtype="float32"
        ),
    ]
    if grid.get("centre_crop"):
        transforms.append(t.ResizeWithPadOrCropd(keys, (-1, *grid["patch"])))
    # A 2-D grid's slices are moved to the channel axis to be normalised one by one.
    by_slice = len(grid["patch"]) == 2
    normalise = t.NormalizeIntensity(channel_wise=True)
    return [
        *transforms,
        t.Lambdad("image", lambda x: normalise(x[0])[None] if by_slice else normalise(x), track_meta=False),
    ]


def apply_with_probability(transform, probability: float) -> t.OneOf:
    return t.OneOf([transform, t.Identity()], [probability, 1 - probability])


def build_loader(directory: Path, grid: dict, elastic: float, device: str):
    files = [
        {"image": path, "label": directory / "labels" / path.name}
        for path in (directory / "images").iterdir()
    ]
    to_tensor = t.EnsureTyped(KEYS, device=device, track_meta=False)
    volumes = monai_data.CacheDataset(
        sorted(files, key=str),
        t.Compose([*build_loading_transforms(KEYS, grid), to_tensor]),
        num_workers=2,
        progress=False,
    )
    samples, patch = list(volumes), grid["patch"]
    monai_data.set_track_meta(False)
    warp = {"prob": 1, "mode": ["bilinear", "nearest"], "spatial_size": patch, "device": device}
    augmentations = [
        apply_with_probability(
            t.RandAffined(
                KEYS, rotate_range=[math.pi / 6], scale_range=[0.2] * len(patch), cache_grid=True, **warp
            ),
            0.5,
        ),
        t.RandGaussianNoised("image", prob=0.5, std=0.5),
    ]
    if len(patch) == 2:
        samples = [
            {key: case[key][:, index] for key in KEYS}
            for case in samples
            for index in case["label"][0].any((1, 2)).nonzero()[:, 0]
        ]
        augmentations.insert(
            1, apply_with_probability(t.Rand2DElasticd(KEYS, (20, 20), (1, 2), **warp), elastic)
        )
    else:
        augmentations[:0] = [t.RandSpatialCropd(KEYS, patch), t.SpatialPadd(KEYS, patch)]
    augment = t.Compose(augmentations).set_random_state(0)
    cached = monai_data.CacheDataset(samples, augment, copy_cache=False, progress=False)
    sampler = torch.utils.data.RandomSampler(cached, replacement=True, num_samples=10**9)
    return monai_data.DataLoader(cached, batch_size=grid["batch"], sampler=sampler)


def time_step(data, out, step_count, grid, class_count, elastic, device, use_float32=False) -> float:
    """Train the LRFS paper's baseline recipe, and return the seconds of one step."""
    torch.manual_seed(0)
    dims = len(grid["patch"])
    layout = torch.contiguous_format if use_float32 else CHANNELS_LAST[dims]
    network = build_resunet(dims, class_count, device, layout)
    loss = DiceLoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (0.005 * step_count)) * (1 - step / step_count) ** 0.9
    )
    timestamps = []
    for step, batch in zip(
        range(1, step_count + 1), build_loader(Path(data), grid, elastic, device), strict=False
    ):
        with create_autocast(device, enabled=not use_float32):
            logits = network(batch["image"].to(memory_format=layout))
        value = loss(logits.float().contiguous(), batch["label"])
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in (WARMUP_STEP_COUNT, step_count):
            assert value.isfinite()
            timestamps.append(time.perf_counter())
    Path(out).mkdir()
    save_file(
        {name: w.contiguous() for name, w in network.state_dict().items()}, Path(out, "model.safetensors")
    )
    window = {"window": grid["patch"], "overlap": 0.25, "mirror": False}
    Path(out, "recipe.json").write_text(json.dumps({"data": grid, "predict": window}))
    return (timestamps[1] - timestamps[0]) / (step_count - WARMUP_STEP_COUNT)


@torch.inference_mode()
def predict_masks(run, inputs, out, device) -> None:
    """Use the weights and settings of a freqseg run, or of `time_step`."""
    json_path = Path(run, "recipe.json")
    recipe = (
        json.loads(json_path.read_text())
        if json_path.exists()
        else tomllib.loads(Path(run, "recipe.toml").read_text())
    )
    window, weights = recipe["predict"], load_file(Path(run, "model.safetensors"))
    dims = len(window["window"])
    network = build_resunet(dims, len(weights["model.2.0.conv.bias"]), device, CHANNELS_LAST[dims]).eval()
    network.load_state_dict(weights)

    def compute_probabilities(batch: torch.Tensor) -> torch.Tensor:
        batch = (batch[:, :, 0] if dims == 2 else batch).to(memory_format=CHANNELS_LAST[dims])
        with create_autocast(device):
            probabilities = network(batch).float().contiguous().softmax(1)
            if window["mirror"]:
                probabilities += network(batch.flip(-1)).float().contiguous().softmax(1).flip(-1)
        return probabilities[:, :, None] if dims == 2 else probabilities

    window_shape = (1, *window["window"])[-3:]
    infer = partial(sliding_window_inference, overlap=window["overlap"], mode="gaussian")
    read = t.Compose(build_loading_transforms(["image"], recipe["data"]))
    write = t.Compose(
        [
            t.Invertd("mask", read, "image", nearest_interp=False, device=device),
            t.AsDiscreted("mask", argmax=True),
            t.SaveImaged(
                "mask",
                output_dir=out,
                output_postfix="",
                output_dtype=np.uint8,
                separate_folder=False,
                print_log=False,
            ),
        ]
    )
    for path in sorted(Path(inputs).iterdir()):
        case = read({"image": path})
        volume = case["image"].as_tensor()[None].to(device)
        probabilities = infer(
            volume, window_shape, max(1, 2**20 // math.prod(window_shape)), compute_probabilities
        )[0]
        write(case | {"mask": monai_data.MetaTensor(probabilities).copy_meta_from(case["image"])})


def evaluate_masks(predicted, reference, out) -> None:
    load, rows = t.LoadImage(dtype=np.uint8), []
    for path in sorted(Path(reference).iterdir()):
        masks = load(Path(predicted, path.name)), load(path)
        class_values = torch.arange(1, int(masks[1].max()) + 1, dtype=torch.uint8).view(-1, 1, 1, 1)
        predicted_mask, reference_mask = ((mask.as_tensor() == class_values)[None] for mask in masks)
        options = {
            "y_pred": predicted_mask,
            "y": reference_mask,
            "include_background": True,
            "spacing": masks[1].pixdim.tolist(),
        }
        rows.append(
            {
                "assd": metrics.compute_average_surface_distance(symmetric=True, **options),
                "hd95": metrics.compute_hausdorff_distance(percentile=95, **options),
                "surface_dice": metrics.compute_surface_dice(
                    class_thresholds=[1.0] * len(class_values), **options
                ),
            }
        )
    means = {name: float(torch.cat([row[name] for row in rows]).mean()) for name in rows[0]}
    Path(out).write_text(json.dumps({"mean": means}))


if __name__ == "__main__":
    start = time.perf_counter()
    result = {"step": time_step, "predict": predict_masks, "evaluate": evaluate_masks}[sys.argv[1]](
        **json.loads(sys.argv[2])
    )
    print(result or time.perf_counter() - start)
