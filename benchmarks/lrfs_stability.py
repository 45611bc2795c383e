"""Train three networks for a long time under each form of LRFS, and report where κ ends up.

python benchmarks/lrfs_stability.py DATA [--steps 2000] [--seed 0]
python benchmarks/lrfs_stability.py DATA --rounding --steps 300

DATA holds images/ and labels/: NIfTI volumes with the slices along the last axis, in matching order.
The networks are MONAI's, so this needs the environment of tests/peers/requirements.txt.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel
import torch
from monai.networks.nets import AttentionUnet, BasicUNet, UNet
from torch import Tensor, nn
from torch.nn import functional

from freqseg import LRFS, DiceLoss, FreqsegError

NETWORKS: dict[str, tuple[Callable[[], nn.Module], str]] = {
    "ResUNet": (
        lambda: UNet(2, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, act="leakyrelu"),
        "model.1.submodule.1.submodule.1.submodule.1.submodule",
    ),
    "UNet": (lambda: BasicUNet(2, 1, 2, (4, 8, 16, 16, 32, 4)), "down_4"),
    "AttentionUNet": (
        lambda: AttentionUnet(2, 1, 2, (4, 8, 16, 32), (2, 2, 2)),
        "model.1.submodule.1.submodule.1.submodule",
    ),
}
FORMS: dict[str, dict[str, Any]] = {
    "stopped": {"weight": 1e-2, "gradient": "stopped"},
    "default": {},
    "both": {"weight": 1e-2},
    "scale-free": {"weight": 1e-2, "scale_free": True},
}
FIELD_MM = 140


def load_labelled_slices(directory: Path, size: int) -> tuple[Tensor, Tensor]:
    """Return z-scored centre crops of the slices that contain a label, and their masks."""
    slices = []
    for paths in zip(sorted(directory.glob("images/*")), sorted(directory.glob("labels/*")), strict=True):
        volumes: list[Any] = [nibabel.load(path) for path in paths]
        pair = torch.stack([torch.from_numpy(v.get_fdata(dtype="float32")) for v in volumes]).movedim(-1, 0)
        pair[:, 1] = pair[:, 1] > 0
        crop_size = min(round(FIELD_MM / volumes[0].header.get_zooms()[0]), *pair.shape[2:])
        top, left = ((n - crop_size) // 2 for n in pair.shape[2:])
        pair = pair[pair[:, 1].flatten(1).any(1), :, top : top + crop_size, left : left + crop_size]
        slices.append(functional.interpolate(pair, size=size, mode="bilinear"))
    images, labels = torch.cat(slices).split(1, dim=1)
    return functional.instance_norm(images), (labels > 0.5).long()


def train_network(model: nn.Module, lrfs: LRFS, images: Tensor, labels: Tensor, step_count: int) -> str:
    """Train as the paper does, with LRFS after 10% of the steps. Return the cells of a table row."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, step_count, power=0.9)
    dice, history = DiceLoss(include_background=False), []
    for step in range(step_count):
        indices = torch.randint(len(images), (8,))
        top, left = torch.randint(images.shape[-1] - 48 + 1, (2,)).tolist()
        batch, target = (t[indices, :, top : top + 48, left : left + 48] for t in (images, labels))
        loss = total = dice(model(batch), target)
        if step >= step_count // 10:
            try:
                total = loss + lrfs(batch)
            except FreqsegError as error:
                return f"stopped at step {step}: {str(error).split(' in ')[0]} | | | "
            history.append([float(lrfs.kappa_mid), float(lrfs.kappa_high), 1 - loss.item()])
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        schedule.step()
    mid, high, score = torch.tensor(history[-100:]).mean(0)
    return f"{mid:.2f} | {high:.2f} | {torch.tensor(history)[:, :2].max():.2f} | {100 * score:.1f}"


def measure_rounding(images: Tensor, labels: Tensor, step_count: int) -> None:
    """Print κ under bfloat16 autocast, as a multiple of κ in float32, for trained networks."""
    print("| network | κ_mid | κ_high | κ_high, precise=False |\n|---|---|---|---|")
    batch = images[torch.randperm(len(images))[:16]]
    for name, (build, layer) in NETWORKS.items():
        model = build()
        train_network(model, LRFS(model, layer), images, labels, step_count)
        reference, precise, imprecise = (LRFS(model, layer, precise=p) for p in (True, True, False))
        with torch.no_grad():
            reference(batch)
            with torch.autocast("cpu", torch.bfloat16):
                precise(batch)
                imprecise(batch)
        print(
            f"| {name} | {precise.kappa_mid / reference.kappa_mid:.3f} "
            f"| {precise.kappa_high / reference.kappa_high:.3f} "
            f"| {imprecise.kappa_high / reference.kappa_high:.3f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--rounding", action="store_true", help="measure what bfloat16 does to κ instead")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    if options.rounding:
        return measure_rounding(*load_labelled_slices(options.data, 192), options.steps)
    images, labels = load_labelled_slices(options.data, 64)
    print("| form | network | κ_mid | κ_high | largest κ | training Dice |\n|---|---|---|---|---|---|")
    for form in options.forms:
        for name in options.networks:
            build, layer = NETWORKS[name]
            torch.manual_seed(options.seed)
            model = build()
            result = train_network(model, LRFS(model, layer, **FORMS[form]), images, labels, options.steps)
            print(f"| {form} | {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
