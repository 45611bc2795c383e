"""What NRRD and MetaImage share: a text header, then raw or deflated voxels that SimpleITK reads.

The encoders write their own headers, since ITK writes no units and aborts on a non-UTF-8 path.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from isal import isal_zlib

from freqseg.errors import FreqsegError
from freqseg.io.files import escape_surrogates
from freqseg.io.image import LPS_TO_RAS, Image, ReadOptions, format_shape
from freqseg.io.units import get_mm_per_unit

_CHUNK_SIZE = 1 << 16
_AUTO_DETECT_WBITS = isal_zlib.MAX_WBITS | 32  # Accepts a zlib or a gzip header.


@dataclass(frozen=True)
class ItkHeader:
    """The unit of each world axis as the file spells it (empty if unstated), and its length in mm."""

    units: tuple[str, ...]
    mm_per_unit: tuple[float, ...]


def iterate_header_lines(path: Path) -> Generator[tuple[str, int]]:
    """Yield each line without surrounding white space, and the offset that follows it."""
    with path.open("rb") as file:
        while line := file.readline(_CHUNK_SIZE):
            yield line.decode(errors="surrogateescape").strip(), file.tell()


def find_data_files(path: Path, specification: str, following_lines: Iterable[str]) -> list[Path]:
    """Return the files that a detached header names: one file, `LIST`, or `pattern first last step`."""
    if re.match(r"LIST\b", specification):
        names = [line for line in following_lines if line]
    elif match := re.fullmatch(r"(.*%\d*d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+\d+)?", specification):
        first, last, step = map(int, match.groups()[1:])
        indices = range(first, last + (1 if step > 0 else -1), step)
        names = [match[1] % index for index in indices[:_CHUNK_SIZE]]
    else:
        names = [specification]
    data_paths = [path.parent / name for name in names]
    if not all(data_path.is_file() for data_path in data_paths):
        # The name is omitted: it comes from the header, and often predates anonymisation.
        raise FreqsegError(
            f"{path} is only a header, and the data file that it names is missing. Copy that file beside "
            "it or, if it was renamed, correct its name in the header."
        )
    return data_paths


def count_inflated_bytes(path: Path, offset: int, max_byte_count: int) -> int:
    """Decompress in constant memory, until the stream ends or passes `max_byte_count`."""
    byte_count, stream = 0, isal_zlib.decompressobj(_AUTO_DETECT_WBITS)
    with path.open("rb") as file:
        file.seek(offset)
        while not stream.eof and byte_count <= max_byte_count:
            if not (chunk := file.read(_CHUNK_SIZE // 4)):
                raise EOFError
            byte_count += len(stream.decompress(chunk))
    return byte_count


def read_with_itk(
    path: Path,
    options: ReadOptions,
    *,
    image_io: str,
    units: Sequence[str],
    has_spacing: bool,
    is_sequence: bool = False,
    readable_path: Path | None = None,
) -> Image:
    """Read `path`, or the corrected copy `readable_path`. `is_sequence`: the header marks a time axis."""
    import SimpleITK as sitk

    with _link_utf8_path(readable_path or path) as utf8_path:
        file = sitk.ReadImage(str(utf8_path), imageIO=image_io)
    axis_count = file.GetDimension()
    ndim = min(axis_count, 3)
    array = sitk.GetArrayFromImage(file)
    array = array.transpose(*reversed(range(axis_count)), *range(axis_count, array.ndim))
    extra_shape = [size for size in array.shape[ndim:] if size > 1]
    if len(extra_shape) > 2:
        raise FreqsegError(f"{path} has the shape {format_shape(array.shape)}. Give a 2-D or 3-D image.")
    is_time_series = len(extra_shape) == 2 or any(
        options.is_time_axis(length, is_marked=is_sequence) for length in extra_shape
    )
    if is_time_series:
        options.validate_time_series(path, extra_shape[0])

    units = [*units, "", "", ""][:ndim]
    factors = [get_mm_per_unit(unit, path) for unit in units]
    header = ItkHeader(tuple(units), tuple(factor or 1.0 for factor in factors))
    lps = np.eye(4)
    directions = np.reshape(file.GetDirection(), (axis_count, axis_count))
    lps[:ndim, :ndim] = (directions * file.GetSpacing())[:ndim, :ndim]
    lps[:ndim, 3] = file.GetOrigin()[:ndim]
    lps[:ndim] *= np.array(header.mm_per_unit)[:, None]
    return Image(
        array.reshape(*array.shape[:ndim], *extra_shape),
        LPS_TO_RAS @ lps,
        ndim,
        path,
        has_spacing=has_spacing and None not in factors,
        is_time_series=is_time_series,
        header=header,
    )


@contextmanager
def _link_utf8_path(path: Path) -> Iterator[Path]:
    """Yield `path`, or a symbolic link to it if it is not UTF-8: SimpleITK would abort the process."""
    if escape_surrogates(str(path)) == str(path):
        yield path
        return
    with TemporaryDirectory() as directory:
        link = Path(directory, f".header{path.suffix}")
        link.symlink_to(path.absolute())
        for sibling in path.absolute().parent.iterdir():  # A detached header names its data file relatively.
            if sibling.suffix != path.suffix:
                Path(directory, sibling.name).symlink_to(sibling)
        yield link


def convert_to_file_units(image: Image) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return the axis vectors (as rows) and the origin in LPS and the source's units, and those units."""
    ndim = image.ndim
    header = image.header if isinstance(image.header, ItkHeader) else ItkHeader(("",) * ndim, (1.0,) * ndim)
    lps = (LPS_TO_RAS @ image.affine)[:ndim] / np.array(header.mm_per_unit)[:, None]
    return lps[:, :ndim].T, lps[:, 3], header.units


def format_numbers(values: Iterable[float], separator: str = " ") -> str:
    return separator.join(f"{value + 0:.15g}" for value in values)  # Adding 0 turns -0.0 into 0.0.


def write_header_and_voxels(path: Path, lines: Sequence[str], image: Image, *, as_gzip: bool) -> None:
    """Write little-endian deflated voxels, with channels varying fastest and then the axes in order."""
    array = np.moveaxis(image.array, -1, 0) if image.has_channel_axis else image.array
    stream = isal_zlib.compressobj(1, wbits=isal_zlib.MAX_WBITS | (16 if as_gzip else 0))
    chunks = [stream.compress(plane.astype(array.dtype.newbyteorder("<")).tobytes()) for plane in array.T]
    chunks.append(stream.flush())
    text = "".join(f"{line}\n" for line in lines).replace("{data_size}", str(sum(map(len, chunks))))
    with path.open("wb") as file:
        file.writelines([text.encode(errors="surrogateescape"), *chunks])


def is_spacing_omitted(image: Image) -> bool:
    """Whether the source header had no voxel size, so that its mask must not claim 1 mm."""
    return isinstance(image.header, ItkHeader) and not image.has_spacing and not any(image.header.units)
