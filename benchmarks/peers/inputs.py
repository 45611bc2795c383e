"""The benchmarks' data sets, each as `images` and `labels` in a working directory."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

CT_SHAPE, CT_SPACING = (512, 512, 100), (0.8, 0.8, 2.0)


def generate_smooth_noise(shape: Sequence[int], knot_count: int, rng: np.random.Generator) -> np.ndarray:
    field = rng.normal(size=[knot_count] * len(shape)).astype(np.float32)
    for axis, size in enumerate(shape):
        weights = ndimage.zoom(
            np.eye(knot_count, dtype=np.float32), (size / knot_count, 1), order=1, mode="nearest"
        )
        field = np.moveaxis(np.tensordot(weights, field, (1, axis)), 0, axis)
    return field / field.std()


def generate_organ_mask(
    shape: Sequence[int], spacing: Sequence[float], class_count: int, seed: int, error_mm: float = 0
) -> np.ndarray:
    """Generate irregular organs. With `error_mm`, each has a displaced surface and a false component."""
    rng, error_rng = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    mask, extent = np.zeros(shape, np.uint8, "F"), np.multiply(shape, spacing)
    for value in range(1, class_count + 1):
        radius, centre = extent.min() * 0.25 / np.sqrt(value), rng.uniform(0.3, 0.7, 3) * shape
        half_width = 1.6 * radius / np.array(spacing)
        starts, stops = (
            (centre - half_width).clip(0).astype(int),
            (centre + half_width).clip(0, shape).astype(int),
        )
        box = tuple(map(slice, starts, stops, strict=True))
        offsets = zip(np.ogrid[box], centre, spacing, strict=True)
        depth = radius - np.sqrt(sum(((i - c) * s).astype(np.float32) ** 2 for i, c, s in offsets))
        depth += 0.15 * radius * generate_smooth_noise(depth.shape, 6, rng)
        mask[box][depth > error_mm * generate_smooth_noise(depth.shape, 12, error_rng)] = value
        if error_mm:
            mask[tuple(slice(start, start + 2) for start in error_rng.integers(shape))] = value
    return mask


def save_nifti(array: np.ndarray, spacing: Sequence[float], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(array, np.diag([*spacing, 1])).to_filename(path)


def write_ct(directory: Path, seeds: range, shape=CT_SHAPE, spacing=CT_SPACING, class_count: int = 4) -> Path:
    """Write CT scans: organs of different densities, in a body, in air."""
    for seed in seeds if not directory.exists() else ():
        label = generate_organ_mask(shape, spacing, class_count, seed)
        x, y = np.ogrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
        image = np.linspace(-80, 400, class_count + 1).astype(np.int16)[label]
        image[(x / 0.9) ** 2 + (y / 0.8) ** 2 > 1] = -1000
        image += np.random.default_rng(seed).integers(-30, 30, shape[::-1], np.int16).T
        save_nifti(image, spacing, directory / "images" / f"case{seed}.nii.gz")
        save_nifti(label, spacing, directory / "labels" / f"case{seed}.nii.gz")
    return directory


def write_large_scan(directory: str, shape: Sequence[int], spacing: Sequence[float]) -> None:
    """Write one scan in float32, the dtype that needs the most memory."""
    with tempfile.TemporaryDirectory() as temporary:
        (path,) = (write_ct(Path(temporary, "ct"), range(1), shape, spacing, 29) / "images").iterdir()
        save_nifti(nib.load(path).get_fdata(dtype=np.float32), spacing, Path(directory, "large.nii"))


def write_masks(
    directory: Path,
    case_count: int,
    shape: Sequence[int],
    spacing: Sequence[float],
    class_count: int,
    error_mm: float,
) -> Path:
    """Write references to `labels`, and to `masks` predictions with surface errors of about `error_mm`."""
    for seed in range(case_count) if not directory.exists() else ():
        for subdirectory, error in (("labels", 0), ("masks", error_mm)):
            save_nifti(
                generate_organ_mask(shape, spacing, class_count, seed, error),
                spacing,
                directory / subdirectory / f"case{seed}.nii.gz",
            )
    return directory


def copy_cases(source: Path, directory: Path, selection: slice = slice(None)) -> Path:
    """Copy cases from a data set in either layout, `images` or `imagesTr`."""
    for subdirectory in ("images", "labels") if not directory.exists() else ():
        (directory / subdirectory).mkdir(parents=True)
        for path in sorted(source.glob(f"{subdirectory}*/[!.]*"))[selection]:
            shutil.copyfile(path, directory / subdirectory / path.name)
    return directory


def convert_for_nnunet(source: Path, root: Path, class_count: int, modality: str) -> dict[str, str]:
    """Link the data set into nnU-Net's layout, and return the environment variables that locate it."""
    raw = root / "raw" / "Dataset001_Cases"
    for subdirectory, suffix in (("images", "_0000"), ("labels", "")):
        (raw / f"{subdirectory}Tr").mkdir(parents=True)
        for path in (source / subdirectory).iterdir():
            (raw / f"{subdirectory}Tr" / path.name.replace(".nii", f"{suffix}.nii")).symlink_to(path)
    description = {
        "channel_names": {"0": modality},
        "labels": {"background": 0} | {f"class{value}": value for value in range(1, class_count)},
        "numTraining": len(list((source / "images").iterdir())),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    return {
        f"nnUNet_{subdirectory}": str(root / subdirectory)
        for subdirectory in ("raw", "preprocessed", "results")
    }
