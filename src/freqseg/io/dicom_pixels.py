"""DICOM pixel data. This module is also a pydicom decoder plugin for imagecodecs.

pydicom's own plugins for JPEG-LS, lossless JPEG and HTJ2K have no wheels for current Python versions.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, as_pixel_options, get_decoder
from pydicom.pixels.decoders.base import Decoder

from freqseg.errors import FreqsegError

# pydicom's plugin protocol requires this name, and `is_available`.
DECODER_DEPENDENCIES = dict.fromkeys(
    (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes), ("imagecodecs",)
)


def is_available(transfer_syntax: str) -> bool:
    return transfer_syntax in DECODER_DEPENDENCIES


def decode_frame(data: bytes, runner: Any) -> bytes:
    """Decode one frame for pydicom, which then corrects its sign and colour space."""
    import imagecodecs

    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(data, planar=False)
    elif runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(data, planar=False, keepcolorspace=True)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # The decoder inverts these.
            runner.set_option("photometric_interpretation", "RGB")
    else:
        color_space = "RGB" if runner.samples_per_pixel == 3 else None  # Equal in and out: no conversion.
        pixels = imagecodecs.jpeg_decode(data, colorspace=color_space, outcolorspace=color_space)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    runner.set_option("planar_configuration", 0)
    return pixels.tobytes()


@cache
def _create_decoder(transfer_syntax: uid.UID) -> Decoder:
    """Create a private decoder, so that pydicom's global ones stay unchanged."""
    decoder = Decoder(transfer_syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def select_decoder(path: Path, header: pydicom.Dataset) -> Decoder:
    transfer_syntax = header.file_meta.TransferSyntaxUID
    is_8_bit_jpeg = (
        transfer_syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and header.BitsStored == 8
    )
    if is_available(transfer_syntax) and not is_8_bit_jpeg:  # pydicom decodes 8-bit JPEG with Pillow.
        return _create_decoder(transfer_syntax)
    try:
        return get_decoder(transfer_syntax)
    except NotImplementedError as error:
        raise FreqsegError(
            f"{path} uses the transfer syntax {transfer_syntax.name}, which freqseg cannot decode. "
            "Export it uncompressed, or as JPEG, JPEG-LS, JPEG 2000 or RLE."
        ) from error


def read_pixels(path: Path, header: pydicom.Dataset) -> np.ndarray:
    """Return all frames before rescaling, with bright as high, and release the pixel data of `header`."""
    pixels, _ = select_decoder(path, header).as_array(header, validate=True, **as_pixel_options(header))
    header.pop("PixelData", None)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(pixels, header)
    return _apply_value_transforms(pixels, header)


def get_padding_value(header: pydicom.Dataset) -> float | None:
    """Return PixelPaddingValue in the units of `read_pixels`, or None if the header has none."""
    value = header.get("PixelPaddingValue")
    if not isinstance(value, int):
        return None
    # Writers confuse the VRs US and SS. The bit pattern is correct either way.
    stored = np.array([value & 0xFFFF], np.uint16).view(np.int16 if header.PixelRepresentation else np.uint16)
    return float(_apply_value_transforms(stored, header)[0])


def _apply_value_transforms(pixels: np.ndarray, header: pydicom.Dataset) -> np.ndarray:
    if header.PhotometricInterpretation == "MONOCHROME1":
        pixels = ~pixels if header.PixelRepresentation else 2**header.BitsStored - 1 - pixels
    return apply_modality_lut(pixels, header) if header.get("ModalityLUTSequence") else pixels
