"""Synthetic scans from simulated scanners, for the demo and the tests.

Each case is a body with a deformed ellipsoidal organ (label 1) and its darker core (label 2), among
distractors. All sites draw from one population of anatomies, so only the scanner differs.
"""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from freqseg.errors import FreqsegError

SOURCE_SITE = "source"

_FIELD_OF_VIEW_MM = np.array([96.0, 96.0, 64.0])


@dataclass(frozen=True)
class Scanner:
    """The acquisition parameters of one site."""

    noise: float = 0.04  # Standard deviation. The organ's intensity is about 0.65.
    blur_mm: float = 0.6
    bias: float = 0.05  # Standard deviation of the logarithm of the bias field.
    gamma: float = 1.0
    gain: float = 1000.0
    voxel_scale: tuple[float, float, float] = (1.0, 1.0, 1.0)  # Relative to the source site's spacing.
    orientation: str = "RAS"


SCANNERS = {
    SOURCE_SITE: Scanner(),
    "noisy": Scanner(
        noise=0.11, blur_mm=0.3, gamma=1.2, gain=300, voxel_scale=(0.85, 0.85, 1), orientation="LPS"
    ),
    "blurred": Scanner(
        noise=0.02, blur_mm=1.8, gamma=0.6, gain=2500, voxel_scale=(1.25, 1.25, 1.15), orientation="LAI"
    ),
    "shaded": Scanner(
        noise=0.05, bias=0.4, gamma=1.4, gain=600, voxel_scale=(1.1, 1.1, 0.8), orientation="SPR"
    ),
}


def write_sites(
    directory: str | Path, cases_per_site: int, seed: int, shape: tuple[int, int, int] = (64, 64, 16)
) -> dict[str, Path]:
    """Write `directory/<site>/images` and `labels` for each scanner. Return the site paths, source first.

    `shape` is the source site's shape. The field of view is fixed, so a smaller shape gives coarser voxels.
    """
    if cases_per_site < 1:
        raise FreqsegError(f"cases_per_site must be >= 1, got {cases_per_site}.")
    if len(shape) != 3 or min(shape) < 4:
        raise FreqsegError(f"shape must have three sizes, each >= 4, got {shape}.")
    sites = {name: Path(directory) / name for name in SCANNERS}
    for site_index, (name, scanner) in enumerate(SCANNERS.items()):
        site_shape = np.rint(np.divide(shape, scanner.voxel_scale)).astype(int)
        spacing = _FIELD_OF_VIEW_MM / site_shape
        for case_index in range(cases_per_site):
            rng = np.random.default_rng([seed, site_index, case_index])
            tissue, label = _generate_anatomy(site_shape, spacing, rng)
            volumes = {"images": _simulate_acquisition(tissue, spacing, scanner, rng), "labels": label}
            for subdirectory, array in volumes.items():
                _write_nifti(
                    sites[name] / subdirectory / f"{name}_{case_index:03}.nii.gz",
                    array,
                    spacing,
                    scanner.orientation,
                )
    return sites


def _generate_anatomy(
    shape: np.ndarray, spacing: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tissue intensity in about [0, 1], and the label, on a RAS grid."""
    position_mm = (np.indices(tuple(shape)).T - (shape - 1) / 2).T * spacing[:, None, None, None]
    # One displacement field deforms all ellipsoids, so adjacent ones keep their common boundary.
    x, y, z = (position_mm + [1.8 * _sample_smooth_field(shape, 7, rng) for _ in range(3)]).astype(np.float32)
    tissue = np.zeros(shape, np.float32)

    def draw_ellipsoid(
        centre: ArrayLike, radii: ArrayLike, intensity: float, angle: float = 0.0
    ) -> np.ndarray:
        (cx, cy, cz), (a, b, c) = np.ravel(centre).tolist(), np.ravel(radii).tolist()
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        u, v = cos * (x - cx) + sin * (y - cy), cos * (y - cy) - sin * (x - cx)
        is_inside = (u / a) ** 2 + (v / b) ** 2 + ((z - cz) / c) ** 2 < 1
        tissue[is_inside] = intensity * rng.uniform(0.93, 1.07)
        return is_inside

    body_radii = np.array([46, 43, 200]) * rng.uniform(0.95, 1.05, 3)
    draw_ellipsoid((0, 0, 0), body_radii, 0.8)  # Subcutaneous fat.
    draw_ellipsoid((0, 0, 0), body_radii - 4, 0.35)
    # Distractors share the organ's and the core's intensity, so that no threshold segments either.
    for intensity in (0.4, 1.0, 0.12) * 2 + (0.65,) * 7:
        azimuth = rng.uniform(0, 2 * np.pi)
        position = (27 * np.cos(azimuth), 25 * np.sin(azimuth), rng.uniform(-26, 26))
        draw_ellipsoid(position, rng.uniform((5, 5, 8), (10, 13, 20)), intensity, azimuth)

    centre, radii = rng.uniform(-1, 1, 3) * (10, 10, 6), rng.uniform((15, 12, 14), (22, 17, 21))
    angle = rng.uniform(-0.5, 0.5)
    draw_ellipsoid(centre, radii + 1.5, 0.25, angle)  # A dark capsule.
    organ = draw_ellipsoid(centre, radii, 0.65, angle)
    core = draw_ellipsoid(
        centre + rng.uniform(-0.2, 0.2, 3) * radii, radii * rng.uniform(0.45, 0.6, 3), 0.4, angle
    )
    tissue *= 1 + 0.07 * _sample_smooth_field(shape, 20, rng)
    return tissue, np.where(core, 2, organ).astype(np.uint8)


def _simulate_acquisition(
    tissue: np.ndarray, spacing: np.ndarray, scanner: Scanner, rng: np.random.Generator
) -> np.ndarray:
    signal = tissue**scanner.gamma * np.exp(
        scanner.bias * _sample_smooth_field(np.array(tissue.shape), 3, rng)
    )
    signal = ndimage.gaussian_filter(signal, scanner.blur_mm / spacing)
    real, imaginary = rng.normal(0, scanner.noise, (2, *signal.shape))
    magnitude = np.hypot(signal + real, imaginary)  # Rician noise, as in MRI.
    return np.rint(scanner.gain * magnitude).astype(np.int16)


def _sample_smooth_field(shape: np.ndarray, knot_count: int, rng: np.random.Generator) -> np.ndarray:
    """Interpolate `knot_count` random values per axis with Gaussians, to mean 0 and std 1."""
    field = rng.normal(size=(knot_count,) * 3)
    for length in shape:
        weights = np.exp(-((np.arange(knot_count)[:, None] - np.linspace(0, knot_count - 1, length)) ** 2))
        field = np.tensordot(field, weights, axes=(0, 0))
    return (field - field.mean()) / field.std()


def _write_nifti(path: Path, array: np.ndarray, spacing: np.ndarray, orientation: str) -> None:
    origin = -(np.array(array.shape) - 1) / 2 * spacing
    image = nib.Nifti1Image(array, nib.affines.from_matvec(np.diag(spacing), origin))
    image.header.set_xyzt_units("mm")
    from_ras = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", orientation)))
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image.as_reoriented(from_ras), path)
