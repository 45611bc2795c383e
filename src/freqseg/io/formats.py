"""The table of image file formats. To add a format, add a codec module and a row of `FORMATS`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from freqseg.errors import FreqsegError
from freqseg.io.image import Image, ReadOptions


class Codec(Protocol):
    """The functions of a codec module."""

    def decode_image(self, path: Path, options: ReadOptions) -> Image: ...

    def encode_image(self, image: Image, path: Path) -> None:
        """Needed only by formats without a `mask_extension`."""

    def has_color_header(self, path: Path) -> bool:
        """Whether the header allows colour. Needed only by DICOM and raster formats."""


@dataclass(frozen=True)
class Format:
    """One row of the table.

    Attributes:
        name: The name in messages.
        module: The codec module in `freqseg.io`.
        extensions: In lower case, with the longest first.
        mask_extension: The extension for masks of a read-only format.
        is_raster: Whether the last spatial axes are rows and columns, with no position in the world.
        is_lossy: Whether compression alters values.
    """

    name: str
    module: str
    extensions: tuple[str, ...]
    mask_extension: str | None = None
    is_raster: bool = False
    is_lossy: bool = False

    def load_codec(self) -> Codec:
        """Import on first use: all codecs together would add most of a second to start-up."""
        return cast(Codec, import_module(f"freqseg.io.{self.module}"))


DICOM = Format("DICOM", "dicom", (".dcm", ".dicom", ".ima"), mask_extension=".nii.gz")
FORMATS = (
    Format("NIfTI", "nifti", (".nii.gz", ".nii")),
    Format("Analyze", "nifti", (".hdr.gz", ".hdr"), mask_extension=".nii.gz"),
    Format("NRRD", "nrrd", (".nrrd", ".nhdr")),
    Format("MetaImage", "metaimage", (".mha", ".mhd")),
    DICOM,
    Format("PNG", "raster", (".png",), is_raster=True),
    Format("JPEG", "raster", (".jpg", ".jpeg"), mask_extension=".png", is_raster=True, is_lossy=True),
    Format("BMP", "raster", (".bmp",), mask_extension=".png", is_raster=True),
    Format("GIF", "raster", (".gif",), mask_extension=".png", is_raster=True),
    Format("TIFF", "tiff", (".ome.tiff", ".ome.tif", ".tiff", ".tif"), is_raster=True),
)
FORMAT_NAMES = f"{', '.join(row.name for row in FORMATS[:-1])} or {FORMATS[-1].name}"

_FORMAT_BY_EXTENSION = {extension: row for row in FORMATS for extension in row.extensions}
_HEADER_EXTENSIONS = {".img": (".hdr",), ".img.gz": (".hdr.gz", ".hdr")}  # By the data file's extension.


def get_extension(path: Path) -> str:
    """Return the extension that identifies the format, in lower case, or an empty string."""
    name = path.name.lower()
    return next((extension for extension in _FORMAT_BY_EXTENSION if name.endswith(extension)), "")


def get_format(path: Path) -> Format | None:
    """Return the format that the extension identifies. The file need not exist."""
    return _FORMAT_BY_EXTENSION.get(get_extension(path))


def get_mask_extension(path: Path) -> str:
    """Return the extension for the mask of a scan: the scan's own, if its format is writable."""
    return (get_format(path) or DICOM).mask_extension or path.name[-len(get_extension(path)) :]


def is_raster_image(path: Path) -> bool:
    return (row := get_format(path)) is not None and row.is_raster


def is_lossy(path: Path) -> bool:
    return (row := get_format(path)) is not None and row.is_lossy


def is_dicom(path: Path) -> bool:
    """Test the extension or, since DICOM files often have none, the magic number after the preamble."""
    if get_extension(path) or not path.is_file():
        return get_format(path) is DICOM
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError as error:
        raise FreqsegError(f"Cannot open {path}: {error.strerror}. Check its permissions.") from error


def detect_format(path: Path) -> Format | None:
    """Like `get_format`, but recognise an existing DICOM file that has no extension."""
    return DICOM if is_dicom(path) else get_format(path)


def resolve_header_path(path: Path) -> Path:
    """Return the header of an Analyze data file, or else `path`."""
    candidates = (
        path.with_name(path.name[: -len(data_extension)] + spelling)
        for data_extension, header_extensions in _HEADER_EXTENSIONS.items()
        if path.name.lower().endswith(data_extension)
        for extension in header_extensions
        for spelling in (extension, extension.upper())
    )
    return next(filter(Path.is_file, candidates), path)
