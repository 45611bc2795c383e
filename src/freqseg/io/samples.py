"""Interpretation of the samples of raster images: alpha, grey stored as RGB, and lookup tables of masks."""

from dataclasses import replace

import numpy as np

from freqseg.errors import FreqsegError
from freqseg.io.colours import pack_rgb
from freqseg.io.image import Image

_BLACK, _WHITE = 0x000000, 0xFFFFFF
_MIN_BACKGROUND_BORDER_FRACTION = 0.9
_MAX_GREY_CHROMA = 16 / 255  # Of the value range. JPEG compression tints grey pixels by less.
_MAX_MARK_FRACTION = 0.05
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601.


def remove_alpha(image: Image, *, as_label: bool) -> Image:
    """Drop the last channel. In a label, transparent pixels become background."""
    colors, alpha = image.array[..., :-1], image.array[..., -1]
    notes = image.notes
    if alpha.min() != alpha.max() and not as_label:
        notes += (f"{image.path} has transparency, which is ignored.",)
    elif alpha.min() != alpha.max():
        if not colors[alpha > 0].any(axis=-1).all() or len(np.unique(alpha)) > 2 or alpha.min() > 0:
            raise FreqsegError(
                f"{image.path} holds a part of its mask in the alpha channel (transparency). "
                "Save it without transparency, with black for the background."
            )
        colors = colors * (alpha > 0)[..., None]
    return replace(image, array=colors[..., 0].copy() if colors.shape[-1] == 1 else colors, notes=notes)


def collapse_grey_rgb(image: Image) -> Image:
    """Reduce RGB with identical channels to one channel."""
    if image.is_rgb and (image.array == image.array[..., :1]).all():
        return replace(image, array=image.array[..., 0].copy(), is_rgb=False)
    return image


def convert_nearly_grey_rgb(image: Image) -> Image:
    """Reduce RGB to luma if at most `_MAX_MARK_FRACTION` of the pixels are coloured, as by calipers."""
    image = collapse_grey_rgb(image)
    if not image.is_rgb:
        return image
    red, green, blue = np.moveaxis(image.array, -1, 0)
    chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    colored_fraction = np.mean(chroma > _MAX_GREY_CHROMA * float(image.array.max()))
    if colored_fraction > _MAX_MARK_FRACTION:
        return image
    luma = np.einsum("...c,c->...", image.array, _LUMA_WEIGHTS)
    if image.array.dtype.kind != "f":
        luma = np.rint(luma).astype(image.array.dtype)
    note = f"{image.path} is grey apart from {colored_fraction:.2%} of its pixels, so it is read as grey."
    return replace(image, array=luma, is_rgb=False, notes=(*image.notes, note))


def select_mask_polarity(stored: np.ndarray, displayed: np.ndarray, *, prefer_stored: bool) -> np.ndarray:
    """Choose between the stored and the displayed values of a mask whose lookup table inverts.

    Some writers mean the first and some the second, so the one whose border is zero is returned.
    `prefer_stored` decides if the foreground covers a part of the border. The last axes are rows and columns.
    """
    for array in (stored, displayed):
        border = np.concatenate([array[..., [0, -1], :].ravel(), array[..., [0, -1]].ravel()])
        if np.mean(border == 0) >= _MIN_BACKGROUND_BORDER_FRACTION:
            return array
    return stored if prefer_stored else displayed


def apply_label_palette(image: Image, palette: np.ndarray) -> Image:
    """Attach an 8-bit RGB `palette` to a label of indices, unless it only swaps black and white."""
    colors = pack_rgb(palette)
    if np.array_equal(colors, np.arange(255, -1, -1) * 0x010101):  # ImageJ's inverting LUT: display only.
        return image
    indices = np.flatnonzero(np.bincount(image.array.ravel())[: len(colors)]).tolist()
    used_colors = {index: int(colors[index]) for index in indices}
    if {*used_colors.values()} <= {_BLACK, _WHITE} and _BLACK in (used_colors[i] for i in indices if i):
        # Optimisers reorder a palette, so the index of black carries no meaning.
        is_white = (colors == _WHITE)[image.array]
        mask = select_mask_polarity(~is_white, is_white, prefer_stored=False)
        return replace(image, array=mask * np.uint8(255))
    return replace(image, palette=used_colors)
