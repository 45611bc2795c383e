"""Predict with an exported model, without torch or freqseg: python onnx_predict.py MODEL.onnx SCAN MASK

Needs onnxruntime, NumPy and SciPy, with nibabel for NIfTI or Pillow for PNG and JPEG. The graph resamples,
normalises and mirrors. This script only orders the axes, removes islands and writes the label values.
"""

import json
import sys
from itertools import permutations
from pathlib import Path

import numpy as np
import onnxruntime
from scipy import ndimage

RASTER_AFFINE = np.array([[0.0, -1, 0], [-1, 0, 0], [0, 0, 1]])  # A raster image lies like an axial slice.
MM_PER_UNIT = {"meter": 1000, "micron": 0.001}
COLOR_BIT = 1 << 24  # Set in label values that are RGB colours.


def is_nifti(path):
    return path.lower().endswith((".nii", ".nii.gz"))


def read_scan(path, channel_count):
    """Return (X, Y, Z, C) voxels, the 3×3 matrix from indices to RAS mm, and any NIfTI image."""
    if is_nifti(path):
        import nibabel

        nifti = nibabel.load(path)
        voxels = nifti.get_fdata(dtype=np.float32).reshape(*(*nifti.shape, 1)[:3], -1)
        return voxels, nifti.affine[:3, :3] * MM_PER_UNIT.get(nifti.header.get_xyzt_units()[0], 1), nifti
    if not path.lower().endswith((".png", ".jpg", ".jpeg", ".bmp")):
        sys.exit(f"{path} must be a NIfTI, PNG, JPEG or BMP file.")
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(path))
    is_grey = image.mode == "L" or image.mode.startswith(("I", "F"))
    pixels = np.atleast_3d(np.asarray(image if is_grey else image.convert("RGB"), np.float32))
    if channel_count == 1 and np.ptp(pixels, axis=-1).mean() < 1:  # grey, stored as RGB
        pixels = pixels[..., :1]
    elif channel_count == 3 and is_grey:
        pixels = pixels.repeat(3, axis=-1)
    return pixels[:, :, None], RASTER_AFFINE, None


def find_working_order(shape, affine, slice_axis):
    """Return the scan's axes as slices, rows and columns, and which of those three must be reversed."""
    spacing = np.linalg.norm(affine, axis=0)
    cosines = affine / spacing
    if 1 in shape or spacing.max() > 1.5 * np.median(spacing):
        normal = cosines[:, shape.index(1) if 1 in shape else spacing.argmax()]
        if 1 in shape and abs(normal[slice_axis]) <= 0.5:
            slice_axis = np.abs(normal).argmax()
        if abs(normal[slice_axis]) > 0.5:  # Oblique slices are rotated onto the model's slice axis.
            target = np.eye(3)[slice_axis] * np.sign(normal[slice_axis])
            skew = np.cross(np.eye(3), np.cross(normal, target))
            cosines = (np.eye(3) + skew + skew @ skew / (1 + normal @ target)) @ cosines
    cosines = cosines[[slice_axis, *(axis for axis in (2, 1, 0) if axis != slice_axis)]]
    order = max(permutations(range(3)), key=lambda axes: np.abs(cosines[range(3), axes]).sum())
    return order, [axis for axis in range(3) if cosines[axis, order[axis]] < 0]


def compute_voxel_volume(shape, spacing, preprocessing):
    """In the unit of the model's class volumes, which are areas for single slices."""
    if not (preprocessing["has_spacing"] and spacing.all()):
        spacing = spacing if spacing.all() else np.ones(3)
        pixel_size = preprocessing["pixel_size"] or preprocessing["field_of_view"] / np.sqrt(
            np.prod(shape[1:])
        )
        spacing = spacing * pixel_size / np.sqrt(spacing[1:].prod())
    return spacing[1:].prod() if shape[0] == 1 else spacing.prod()


def decode_probabilities(probabilities, voxel_volume, thresholds, regions=()):
    """Return label indices, giving small or uncertain islands to their next most probable value.

    If classes overlap, `regions` has the label indices of each.
    """
    indices = probabilities.argmax(0)
    for index, min_volume in thresholds["min_volumes"] * 2:  # A reassigned island may need a second pass.
        members = regions[index - 1] if regions else [index]
        components, count = ndimage.label(np.isin(indices, members), np.ones((3, 3, 3)))
        if count < 2:
            continue
        voxel_counts = np.bincount(components.ravel())[1:]
        masses = np.bincount(components.ravel(), probabilities[members].sum(0).ravel())[1:]
        confidences = masses / voxel_counts
        relative_limit = thresholds["min_relative_confidence"] * confidences[masses.argmax()]
        is_kept = confidences >= min(thresholds["min_confidence"], relative_limit)
        is_kept &= voxel_counts * voxel_volume >= min_volume
        is_kept |= masses >= thresholds["min_mass_fraction"] * masses.max()
        islands = ~np.append(True, is_kept)[components]
        for member in members:
            probabilities[member][islands] = 0
        indices[islands] = probabilities[:, islands].argmax(0)
    return indices


def write_mask(mask, nifti, path):
    mask = mask.astype(np.result_type(np.min_scalar_type(mask.min()), np.min_scalar_type(mask.max())))
    if nifti is not None:
        import nibabel

        output = type(nifti)(mask.reshape(nifti.shape[:3]), nifti.affine, dtype=mask.dtype)
        output.header.set_xyzt_units(nifti.header.get_xyzt_units()[0])
        nibabel.save(output, path)
        return
    from PIL import Image

    pixels = mask[:, :, 0]
    if pixels.max() >= COLOR_BIT:
        packed = np.where(pixels < COLOR_BIT, pixels * 0x010101, pixels)
        pixels = np.stack([(packed >> shift).astype(np.uint8) for shift in (16, 8, 0)], axis=-1)
    Image.fromarray(pixels).save(path)


def predict_file(model_path, scan_path, mask_path):
    session = onnxruntime.InferenceSession(model_path)
    properties = session.get_modelmeta().custom_metadata_map
    if "spacing" not in [item.name for item in session.get_inputs()]:
        sys.exit(f"{model_path} holds only a network. Export it again, without --network-only.")
    if not mask_path.lower().endswith((".nii", ".nii.gz") if is_nifti(scan_path) else ".png"):
        sys.exit(f"{mask_path} must be a NIfTI file for a NIfTI scan, and otherwise a PNG file.")
    if Path(mask_path).exists() and Path(mask_path).samefile(scan_path):
        sys.exit(f"{mask_path} is the scan itself. Give its mask another name.")
    metadata = json.loads(properties["freqseg"])
    preprocessing, channel_count = metadata["preprocessing"], metadata["network"]["in_channels"]

    voxels, affine, nifti = read_scan(scan_path, channel_count)
    if voxels.shape[-1] != channel_count:
        sys.exit(f"{scan_path} has {voxels.shape[-1]} channel(s), but the model takes {channel_count}.")
    for channel in np.moveaxis(voxels, -1, 0):
        finite = channel[np.isfinite(channel)]
        np.nan_to_num(channel, copy=False, nan=finite.min(), neginf=finite.min(), posinf=finite.max())
    order, reversed_axes = find_working_order(voxels.shape[:3], affine, preprocessing["slice_axis"])
    scan = np.flip(voxels.transpose(*order, 3), reversed_axes)
    spacing = np.zeros(3) if nifti is None else np.linalg.norm(affine, axis=0)[list(order)]

    is_2d = metadata["network"]["dims"] == 2
    if not is_2d and len(scan) == 1:
        sys.exit(f"{scan_path} is a single slice, but the model is 3-D.")
    images = np.moveaxis(scan if is_2d else scan[None], -1, 1)
    (logits,) = session.run(
        None, {"images": np.ascontiguousarray(images), "spacing": spacing.astype(np.float32)}
    )
    probabilities = np.exp(logits.swapaxes(0, 1) if is_2d else logits[0])

    voxel_volume = compute_voxel_volume(scan.shape[:3], spacing, preprocessing)
    values = metadata["labels"]["values"]
    regions = [list(map(values.index, region["values"])) for region in metadata["labels"].get("regions", [])]
    indices = decode_probabilities(probabilities, voxel_volume, json.loads(properties["islands"]), regions)
    indices = np.flip(indices, reversed_axes).transpose(np.argsort(order))
    write_mask(np.array(values)[indices], nifti, mask_path)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    predict_file(*sys.argv[1:])
