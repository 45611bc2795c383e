"""NIfTI, Analyze, NRRD and MetaImage, and what all codecs share."""

import gzip
import os
import subprocess
import sys
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from freqseg import FreqsegError, io, read_image
from freqseg.geometry import reorient_to_canonical
from freqseg.io.formats import FORMATS, get_mask_extension
from freqseg.io.image import TimeSeriesError
from freqseg.io.reading import read_file
from freqseg.io.scans import Scan, read_scan_frames
from freqseg.io.units import get_mm_per_unit
from freqseg.io.writing import write_mask_frames, write_probability_frames

VOLUME = np.random.default_rng(0).integers(0, 200, (6, 7, 8)).astype(np.int16)
AFFINE = nib.affines.from_matvec(np.diag([1.0, 2, 3]), [10, -20, 30])


def write_nifti(path, array=VOLUME, **fields):
    file = nib.Nifti1Image(array, AFFINE, dtype=array.dtype)
    for name, value in fields.items():
        file.header[name] = value
    file.to_filename(path)
    return path


def write_nrrd(path, array, *fields):
    lines = ["NRRD0004", "type: uchar", "encoding: raw", f"dimension: {array.ndim}"]
    lines += [f"sizes: {' '.join(map(str, array.shape))}", *fields, "", ""]
    path.write_bytes("\n".join(lines).encode() + array.astype(np.uint8).tobytes("F"))
    return path


def create_4d_fields(kind):
    return (
        "space: RAS",
        f"kinds: {kind} domain domain domain",
        "space directions: none (1,0,0) (0,2,0) (0,0,3)",
    )


@pytest.mark.parametrize("file_format", FORMATS, ids=lambda row: row.name)
def test_each_format_has_a_decoder_and_a_writable_mask_format(tmp_path, file_format):
    assert callable(file_format.load_codec().decode_image)
    like = read_image(write_nifti(tmp_path / "a.nii", VOLUME[..., 0]))
    for extension in file_format.extensions:
        path = tmp_path / f"mask{get_mask_extension(tmp_path / f'scan{extension}')}"
        io.write_mask(like.array % 3, like, path)
        assert np.array_equal(read_image(path).array, like.array % 3)


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float64])
def test_mask_is_independent_of_orientation_format_and_dtype(tmp_path, extension, dtype):
    rng = np.random.default_rng(list(f"{extension}{dtype}".encode()))
    transform = np.column_stack([rng.permutation(3), rng.choice([1, -1], 3)])
    nib.Nifti1Image(VOLUME.astype(dtype), AFFINE).as_reoriented(transform).to_filename(
        tmp_path / "source.nii"
    )
    sitk.WriteImage(sitk.ReadImage(tmp_path / "source.nii"), tmp_path / f"scan{extension}")
    (scan,) = io.find_scans([tmp_path / f"scan{extension}"])
    image = io.read_scan(scan)
    assert np.array_equal(reorient_to_canonical(image.array, image.affine)[0], VOLUME)

    io.write_mask(image.array > 100, image, tmp_path / "out" / scan.output_name)
    (mask_path,) = (tmp_path / "out").iterdir()
    sitk.WriteImage(sitk.ReadImage(mask_path), tmp_path / "converted.nii")
    actual = nib.as_closest_canonical(nib.load(tmp_path / "converted.nii"))
    assert np.array_equal(actual.dataobj, VOLUME > 100) and np.allclose(actual.affine, AFFINE)

    io.write_probabilities(np.stack([image.array / 256, 1 - image.array / 256]), image, mask_path)
    assert np.array_equal(read_image(mask_path).array[..., 0] * 256, image.array)


def test_skewed_sform_takes_precedence_and_both_transforms_are_written(tmp_path):
    skewed = AFFINE.copy()
    skewed[0, 1] = 0.05
    file = nib.Nifti1Image(VOLUME[..., None], skewed)
    file.set_qform(AFFINE, 1, update_affine=False)
    file.header["descrip"] = b"Doe^Jane"
    file.to_filename(tmp_path / "a.nii")
    image = read_image(tmp_path / "a.nii")
    assert image.array.shape == VOLUME.shape and np.allclose(image.affine, skewed)
    assert "0.30 mm" in image.notes[0]
    io.write_mask(image.array > 9, image, tmp_path / "b.nii")
    mask = nib.load(tmp_path / "b.nii")
    assert mask.shape == file.shape and b"Jane" not in (tmp_path / "b.nii").read_bytes()
    assert np.allclose(mask.get_sform(), skewed) and np.allclose(mask.get_qform(coded=True)[0], AFFINE)


def test_affine_falls_back_to_qform_then_pixdim(tmp_path):
    file = nib.Nifti1Image(VOLUME, None)
    for code in (1, 0):
        file.header.set_qform(AFFINE, code)
        file.to_filename(tmp_path / "a.nii")
        image = read_image(tmp_path / "a.nii")
        assert image.spacing == (1, 2, 3) and np.allclose(image.affine, AFFINE) == bool(code)


def test_big_endian_scaled_nifti_2_is_read(tmp_path):
    file = nib.Nifti2Image(VOLUME, AFFINE, nib.Nifti2Header(endianness=">"), dtype=np.int16)
    for slope, intercept in [(1, 0), (0.5, -10)]:
        file.header.set_slope_inter(slope, intercept)
        file.to_filename(tmp_path / "a.nii.gz")
        array = read_image(tmp_path / "a.nii.gz").array
        assert array.dtype.isnative and np.array_equal(array, VOLUME * slope + intercept)


@pytest.mark.parametrize("image_type", [nib.AnalyzeImage, nib.Nifti1Pair])
def test_header_and_data_pair_is_read_by_either_name(tmp_path, image_type):
    image_type(VOLUME, AFFINE).to_filename(tmp_path / "a.img")
    for name in ("a.hdr", "a.img"):
        image = read_image(tmp_path / name)
        assert np.array_equal(image.array, VOLUME) and image.spacing == (1, 2, 3)
    io.write_mask(image.array > 9, image, tmp_path / "mask.nii.gz")
    assert np.allclose(nib.load(tmp_path / "mask.nii.gz").affine, nib.load(tmp_path / "a.hdr").affine)
    (tmp_path / "a.img").unlink()
    with pytest.raises(FreqsegError, match=r"a\.img is missing"):
        read_image(tmp_path / "a.hdr")


def test_nifti_units_are_converted_to_mm(tmp_path):
    assert read_image(write_nifti(tmp_path / "a.nii", xyzt_units=1)).spacing == (1000, 2000, 3000)
    assert read_image(write_nifti(tmp_path / "a.nii", xyzt_units=3)).spacing == pytest.approx(
        (1e-3, 2e-3, 3e-3)
    )
    with pytest.raises(FreqsegError, match="unknown unit"):
        read_image(write_nifti(tmp_path / "a.nii", xyzt_units=5))


def test_unit_spellings_are_recognized(tmp_path):
    for unit in ("um", "µm", "μm", r"\u00B5m", "micron", "Microns", "micrometer", "micrometres"):
        assert get_mm_per_unit(unit, tmp_path) == 1e-3
    assert [get_mm_per_unit(unit, tmp_path) for unit in ("", "Millimeters", "meter", "pixels")] == [
        1,
        1,
        1e3,
        None,
    ]
    for unit in ("ms", "furlong"):
        with pytest.raises(FreqsegError, match=f"unknown unit '{unit}'"):
            get_mm_per_unit(unit, tmp_path)


@pytest.mark.parametrize("extension", [".nrrd", ".mha"])
@pytest.mark.parametrize(
    "fields",
    [
        ("space: LPS", "space directions: (500,0,0) (0,500,0) (0,0,2000)", 'space units: "um" "um" "um"'),
        ("spacings: 500 500 2000", 'units: "micrometer" "micrometer" "micrometer"'),
    ],
)
def test_mask_is_written_in_units_of_its_scan(tmp_path, fields, extension):
    image = read_image(write_nrrd(tmp_path / "a.nrrd", VOLUME, *fields))
    assert image.spacing == pytest.approx((0.5, 0.5, 2))
    io.write_mask(image.array > 9, image, tmp_path / f"mask{extension}")
    assert sitk.ReadImage(tmp_path / f"mask{extension}").GetSpacing() == pytest.approx((500, 500, 2000))
    assert np.allclose(read_image(tmp_path / f"mask{extension}").affine, image.affine)


@pytest.mark.parametrize("extension", [".nrrd", ".mha"])
def test_mask_of_scan_without_spacing_has_none(tmp_path, extension):
    image = read_image(write_nrrd(tmp_path / "a.nrrd", VOLUME))
    io.write_mask(image.array > 9, image, tmp_path / f"mask{extension}")
    assert not image.has_spacing and not read_image(tmp_path / f"mask{extension}").has_spacing


def test_fourth_nifti_axis_is_channels_unless_marked_as_time(tmp_path):
    array = np.stack([VOLUME, -VOLUME], axis=-1)
    assert np.array_equal(read_image(write_nifti(tmp_path / "a.nii", array)).array, array)
    with pytest.raises(TimeSeriesError):
        read_image(write_nifti(tmp_path / "t.nii", array, xyzt_units=10, pixdim=[1, 1, 2, 3, 2.5, 1, 1, 1]))


def test_fourth_nrrd_axis_is_channels_unless_marked_as_time(tmp_path):
    array = np.stack([VOLUME, VOLUME + 1])
    image = read_image(write_nrrd(tmp_path / "a.nrrd", array, *create_4d_fields("list")))
    assert image.spacing == (1, 2, 3) and np.array_equal(image.array, np.moveaxis(array, 0, -1))
    for kind, *fields in [("time",), ("list", "axis 0 index type:=numeric"), ("list", "MultiVolume.TR:=5")]:
        path = write_nrrd(tmp_path / "a.nrrd", array, *create_4d_fields(kind), *fields)
        with pytest.raises(TimeSeriesError, match="2 volumes"):
            read_image(path)
        frames = read_scan_frames(Scan("a", (path,), "a.nrrd", channels=1))
        assert np.array_equal([frame.array for frame in frames], array) and frames[1].spacing == (1, 2, 3)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha", ".tif"])
def test_time_series_is_read_and_written_by_frame(tmp_path, extension):
    array = np.stack([VOLUME + time for time in range(5)], axis=-1)
    frames = read_scan_frames(Scan("a", (write_nifti(tmp_path / "a.nii", array),), "a.nii", channels=1))
    assert np.array_equal(frames[3].array, VOLUME + 3)
    path = tmp_path / f"mask{extension}"
    write_mask_frames([frame.array % 3 for frame in frames], frames[0], path)
    masks = read_scan_frames(Scan("mask", (path,), path.name, channels=1))
    assert np.array_equal(np.stack([mask.array for mask in masks], axis=-1), array % 3)
    assert masks[0].spacing == pytest.approx((1, 2, 3))

    write_probability_frames([np.stack([f.array / 256, 1 - f.array / 256]) for f in frames], frames[0], path)
    if extension != ".nrrd":  # ITK reads no NRRD with two non-spatial axes.
        assert np.array_equal(read_file(path, allow_time_series=True).array[..., 0] * 256, array)


def test_few_unmarked_volumes_are_never_taken_for_frames(tmp_path):
    path = write_nifti(tmp_path / "a.nii", np.stack([VOLUME] * 4, axis=-1))
    (image,) = read_scan_frames(Scan("a", (path,), "a.nii", channels=1))
    assert image.channels == 4


def test_slicer_layers_get_unique_values(tmp_path):
    layers = np.stack([(VOLUME > 50) + 1, VOLUME > 150])
    segments = [("low", 1, 0), ("high", 2, 0), ("peak", 1, 1)]
    fields = [
        f"Segment{index}_{key}:={value}"
        for index, segment in enumerate(segments)
        for key, value in zip(("Name", "LabelValue", "Layer"), segment, strict=True)
    ]
    path = write_nrrd(tmp_path / "a.seg.nrrd", layers, *create_4d_fields("list"), *fields)
    label = read_file(path, as_label=True)
    assert label.has_layers and label.label_names == {1: "low", 2: "high", 3: "peak"}
    assert np.array_equal(label.array, np.stack([layers[0], layers[1] * 3], axis=-1))


def test_non_finite_and_constant_voxels_are_reported(tmp_path):
    def read(values):
        return io.read_scan(*io.find_scans([write_nifti(tmp_path / "a.nii", np.reshape(values, (1, 2, 2)))]))

    image = read([np.nan, np.inf, 2.0, 5.0])
    assert image.array.ravel().tolist() == [2, 5, 2, 5] and "2 NaN or infinite" in image.notes[0]
    assert "constant" in read([3.0] * 4).notes[0]
    with pytest.raises(FreqsegError, match="only NaN"):
        read([np.nan] * 4)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha"])
def test_corrupt_compressed_data_raises(tmp_path, extension):
    path = tmp_path / f"a{extension}"
    noise = np.random.default_rng(0).integers(0, 256, (30, 30, 30), np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(noise), path, useCompression=True)
    data = path.read_bytes()
    for corrupt_data in (data[:-500], data[:-900] + bytes(100) + data[-800:], b""):
        path.write_bytes(corrupt_data)
        with pytest.raises(FreqsegError, match="damaged"):
            read_image(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_oversized_headers_raise_under_a_memory_limit(tmp_path):
    data = np.random.default_rng(0).bytes(8_000_000)  # At deflate's best ratio, it could hold the claim.
    for size in (9000, 1200):
        header = nib.Nifti1Header()
        header.set_data_shape((size,) * 3)
        (tmp_path / f"{size}.nii").write_bytes(header.binaryblock + bytes(100))
        nrrd = f"NRRD0004\ntype: float\ndimension: 3\nsizes: {size} {size} {size}\nendian: little\nencoding: "
        (tmp_path / f"{size}.nrrd").write_text(f"{nrrd}raw\n\n1234")
        (tmp_path / f"{size}z.nrrd").write_bytes(f"{nrrd}gzip\n\n".encode() + gzip.compress(data, 0))
        mha = f"NDims = 3\nDimSize = {size} {size} {size}\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
        (tmp_path / f"{size}.mha").write_text(f"{mha}1234")
        (tmp_path / f"{size}z.mha").write_bytes(
            f"CompressedData = True\n{mha}".encode() + zlib.compress(data, 0)
        )
    script = """
import resource, sys, freqseg
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
for path in sys.argv[1:]:
    try: freqseg.read_image(path)
    except freqseg.FreqsegError as error: print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script, *tmp_path.iterdir()], text=True)
    assert output.count("above the limit") == output.count("cut short: it cannot hold") == 5


@pytest.mark.parametrize("extension", [".mhd", ".nhdr"])
def test_missing_data_file_is_reported_without_its_name(tmp_path, extension):
    sitk.WriteImage(sitk.GetImageFromArray(VOLUME), tmp_path / f"Jane{extension}")
    (tmp_path / "Jane.raw").unlink()
    with pytest.raises(FreqsegError, match="data file that it names is missing") as caught:
        read_image((tmp_path / f"Jane{extension}").rename(tmp_path / f"a{extension}"))
    assert "Jane" not in str(caught.value)


@pytest.mark.parametrize("specification", ["LIST\n{names}", "s%d.raw 0 7 1"])
def test_metaimage_with_one_data_file_per_slice_is_read(tmp_path, specification):
    for index, pixels in enumerate(VOLUME.T):
        (tmp_path / f"s{index}.raw").write_bytes(pixels.tobytes())
    data_files = specification.format(names="\n".join(f"s{index}.raw" for index in range(8)))
    header = f"NDims = 3\nDimSize = 6 7 8\nElementType = MET_SHORT\nElementDataFile = {data_files}\n"
    (tmp_path / "a.mhd").write_text(header)
    assert np.array_equal(read_image(tmp_path / "a.mhd").array, VOLUME)


@pytest.mark.skipif(sys.platform != "linux", reason="needs arbitrary bytes in file names")
@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".nhdr", ".mhd", ".tif", ".png"])
def test_non_utf8_path_is_read_and_written(tmp_path, extension):
    (tmp_path / "in").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(VOLUME[0].astype(np.uint8)), tmp_path / f"in/a{extension}")
    name = os.fsdecode(b"M\xfcller")
    directory = (tmp_path / "in").rename(tmp_path / name)
    image = read_image((directory / f"a{extension}").rename(directory / f"{name}{extension}"))
    io.write_mask(image.array % 2, image, directory / f"{name}_mask{extension}")
    assert np.array_equal(read_image(directory / f"{name}_mask{extension}").array, image.array % 2)


@pytest.mark.parametrize("extension", [".nrrd", ".mha", ".tif", ".ome.tif"])
def test_mutated_header_is_read_or_raises_freqseg_error(tmp_path, extension):
    path, rng = tmp_path / f"a{extension}", np.random.default_rng(0)
    io.write_mask(VOLUME % 3, read_image(write_nifti(tmp_path / "a.nii")), path)
    data, error_count = path.read_bytes(), 0
    for _ in range(40):
        mutated = bytearray(data)
        mutated[rng.integers(300)] = rng.choice(list(b"\0\n 09-=:(a\xff"))
        path.write_bytes(mutated)
        try:
            assert read_image(path).array.size <= 10 * VOLUME.size
        except FreqsegError:
            error_count += 1
    assert error_count


def test_qform_rounding_near_a_half_turn_is_no_disagreement(tmp_path):
    affine = np.diag([-1.0, -1, 3, 1])
    affine[:2, :2] += [[0, 5e-4], [-5e-4, 0]]
    image = io.Image(np.zeros((200, 200, 2), np.uint8), affine, 3, tmp_path)
    io.write_mask(image.array, image, tmp_path / "mask.nii")
    assert not io.read_label(tmp_path / "mask.nii").notes
