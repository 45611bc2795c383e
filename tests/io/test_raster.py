"""PNG, JPEG, GIF and TIFF."""

import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import SimpleITK as sitk
import tifffile

from freqseg import FreqsegError, io, read_image
from freqseg.io.image import TimeSeriesError
from freqseg.io.reading import read_file
from freqseg.io.scans import Scan, read_scan_frames
from freqseg.io.writing import write_mask_frames

VOLUME = np.random.default_rng(0).integers(0, 200, (6, 7, 8)).astype(np.uint8)
DISC = (np.hypot(*np.ogrid[-32:32, -40:40]) < 20).astype(np.uint8)
INVERTING_LUT = np.repeat(np.arange(255, -1, -1, dtype=np.uint8)[:, None], 3, axis=1)


def write_raster(path, array, palette=None, **options):
    image = PIL.Image.fromarray(array)
    if palette is not None:
        image.putpalette(np.uint8(palette).tobytes())
    image.save(path, **options)
    return path


def write_tiff(path, array, **options):
    tifffile.imwrite(path, array, **options)
    return path


def read_label_array(path):
    return read_file(path, as_label=True).array


def read_scan(path, channel_count):
    return io.read_scan(Scan("a", (path,), "a.png", channel_count))


@pytest.mark.parametrize("extension", [".png", ".tif"])
@pytest.mark.parametrize(
    ("array", "value"),
    [
        (DISC > 0, 1),
        (DISC * np.uint16(1000), 1000),
        (np.dstack([DISC * 255] * 3), 255),
        (np.dstack([*[DISC * 7] * 3, np.full_like(DISC, 255)]), 7),
        (np.dstack([*[np.full_like(DISC, 255)] * 3, DISC * 128]), 255),  # Painted on a transparent layer.
    ],
)
def test_label_sample_types_are_read(tmp_path, array, value, extension):
    path = write_raster(tmp_path / f"a{extension}", array)
    assert np.array_equal(read_label_array(path), DISC.astype(int) * value)


def test_mask_in_alpha_channel_raises(tmp_path):
    for color, alpha in [(0 * DISC, DISC * 255), (DISC | 255, DISC * 200 + np.roll(DISC, 1) * 55)]:
        with pytest.raises(FreqsegError, match="alpha channel"):
            read_label_array(write_raster(tmp_path / "a.png", np.dstack([color, color, color, alpha])))


@pytest.mark.parametrize("extension", [".png", ".tif", ".bmp"])
def test_palette_never_swaps_background_and_foreground(tmp_path, extension):
    path = tmp_path / f"a{extension}"
    label = read_file(write_raster(path, DISC, [0, 0, 0, 200, 0, 0]), as_label=True)
    assert np.array_equal(label.array, DISC) and label.palette == {0: 0, 1: 0xC80000}
    assert np.array_equal(read_image(path).array[..., 0], DISC * 200)
    for indices in (1 - DISC, DISC):  # White on black, and black on white.
        assert np.array_equal(read_label_array(write_raster(path, indices, [255] * 3 + [0] * 3)), DISC * 255)
    assert np.array_equal(
        read_label_array(write_raster(path, (1 - DISC) * 255, INVERTING_LUT)), (1 - DISC) * 255
    )


def test_white_is_zero_inverts_scans_but_no_mask_background(tmp_path):
    def write(array, **options):
        return write_tiff(tmp_path / "a.tif", array, photometric="miniswhite", **options)

    assert np.array_equal(read_image(write(VOLUME)).array, 255 - VOLUME)
    assert np.array_equal(read_label_array(write(DISC * 255, metadata=None)), DISC * 255)
    assert np.array_equal(read_label_array(write(DISC == 0, metadata=None)), DISC)
    imagej_path = write(255 - DISC * 255, metadata=None, description="ImageJ=1.54f\n")
    assert np.array_equal(read_label_array(imagej_path), 255 - DISC * 255)


@pytest.mark.parametrize("extension", [".png", ".tif"])
def test_color_mask_round_trips(tmp_path, extension):
    colors = np.dstack([DISC * 255, np.roll(DISC, 9) * 255, DISC * 255])
    label = io.read_label(write_raster(tmp_path / f"a{extension}", colors))
    assert len(np.unique(label.array)) == 4
    io.write_mask(label.array, label, tmp_path / f"out{extension}")
    assert np.array_equal(PIL.Image.open(tmp_path / f"out{extension}"), colors)


def test_16_bit_color_png_keeps_low_byte(tmp_path):
    array = VOLUME[..., :3].astype(np.uint16) * 20
    sitk.WriteImage(sitk.GetImageFromArray(array, isVector=True), tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png").array, array)


def test_jpeg_exif_orientation_is_applied(tmp_path):
    exif = PIL.Image.Exif()
    exif[274] = 6  # Rotate clockwise to view.
    (scan,) = io.find_scans([write_raster(tmp_path / "c.jpg", DISC[:40] * 255, exif=exif)])
    assert scan.output_name == "c.png"
    assert np.array_equal(io.read_scan(scan).array > 127, np.rot90(DISC[:40], -1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(tmp_path, orientation):
    path = write_tiff(
        tmp_path / "a.tif", VOLUME[0], compression="zlib", extratags=[(274, "H", 1, orientation)]
    )
    assert np.array_equal(read_image(path).array, PIL.ImageOps.exif_transpose(PIL.Image.open(path)))


def test_colored_marks_become_grey_only_for_one_channel(tmp_path):
    rgb = np.dstack([DISC * 100] * 3)
    rgb[3, 4:12] = (255, 255, 0)
    path = write_raster(tmp_path / "a.png", rgb)
    assert np.array_equal(read_scan(path, 1).array, PIL.Image.open(path).convert("L"))
    assert read_scan(path, 3).channels == read_scan(path, None).channels == 3
    assert read_scan(write_raster(tmp_path / "photo.png", VOLUME[..., :3]), 1).channels == 3
    stains = write_tiff(tmp_path / "a.tif", rgb.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    assert read_scan(stains, 1).channels == 3


def test_animation_is_a_time_series(tmp_path):
    path = write_raster(
        tmp_path / "a.gif", VOLUME[0], append_images=map(PIL.Image.fromarray, VOLUME[1:]), save_all=True
    )
    with pytest.raises(TimeSeriesError):
        read_image(path)
    frames = read_scan_frames(Scan("a", (path,), "a.png", 1))
    assert np.array_equal([frame.array for frame in frames], VOLUME)
    masks = [VOLUME[0] % 2] * 5 + [VOLUME[1] % 2]
    write_mask_frames(masks, frames[0], tmp_path / "a.png")
    actual = read_file(tmp_path / "a.png", allow_time_series=True).array
    assert np.array_equal(actual, np.stack(masks, axis=-1))


@pytest.mark.parametrize("compression", [None, "lzw", "packbits", "zlib", "zstd"])
@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
def test_tiff_stack_of_any_sample_type_is_read(tmp_path, dtype, compression):
    array = (VOLUME // 2).astype(dtype)
    image = read_image(write_tiff(tmp_path / "a.tif", array, compression=compression, metadata=None))
    assert np.array_equal(image.array, array) and image.ndim == 3 and not image.has_spacing


def test_tiff_written_page_by_page_is_one_stack(tmp_path):
    for page in VOLUME:
        write_tiff(tmp_path / "a.tif", page, append=True)
    assert np.array_equal(read_image(tmp_path / "a.tif").array, VOLUME)
    with pytest.raises(FreqsegError, match="separate images"):
        read_image(write_tiff(tmp_path / "a.tif", DISC, append=True))


@pytest.mark.parametrize(
    ("sample_count", "options", "expected_count"),
    [
        (4, {"photometric": "rgb", "extrasamples": ["unspecified"], "metadata": None}, 4),
        (4, {"photometric": "rgb"}, 4),
        (4, {"photometric": "rgb", "extrasamples": ["unassalpha"], "metadata": None}, 3),
        (2, {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}, 2),
        (7, {"photometric": "minisblack", "planarconfig": "contig"}, 7),
    ],
)
def test_tiff_extra_samples_are_channels_unless_alpha(tmp_path, sample_count, options, expected_count):
    array = VOLUME[..., :sample_count].astype(np.uint16)
    image = read_image(write_tiff(tmp_path / "a.tif", array, **options))
    assert np.array_equal(image.array, array[..., :expected_count]) and image.ndim == 2


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr"])
def test_tiff_color_spaces_become_rgb(tmp_path, mode):
    converted = PIL.Image.fromarray(VOLUME[..., :3]).convert(mode)
    converted.save(tmp_path / "a.tif")
    assert np.array_equal(read_image(tmp_path / "a.tif").array, converted.convert("RGB"))


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "ZCYX", "unit": "micron", "spacing": 3}},
        {
            "ome": True,
            "metadata": {"axes": "ZCYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3},
        },
    ],
)
def test_hyperstack_axes_and_voxel_size_round_trip(tmp_path, options):
    image = read_image(write_tiff(tmp_path / "a.tif", np.stack([VOLUME, VOLUME + 1], axis=1), **options))
    assert np.array_equal(image.array, np.stack([VOLUME, VOLUME + 1], axis=-1))
    assert image.has_spacing and image.spacing == pytest.approx((3e-3, 5e-4, 2.5e-4))
    for mask in (VOLUME % 2, (VOLUME % 2).astype(int) * 100_000):
        io.write_mask(mask, image, tmp_path / "mask.tif")
        assert np.array_equal(tifffile.imread(tmp_path / "mask.tif"), mask)
        assert read_image(tmp_path / "mask.tif").spacing == pytest.approx(image.spacing)
    probabilities = np.stack([VOLUME / 256, 1 - VOLUME / 256])
    io.write_probabilities(probabilities, image, tmp_path / "p.tif")
    actual = read_image(tmp_path / "p.tif")
    assert np.array_equal(actual.array, np.moveaxis(probabilities, 0, -1))
    assert actual.spacing == pytest.approx(image.spacing)


def test_print_resolution_is_no_voxel_size(tmp_path):
    assert not read_image(write_raster(tmp_path / "a.tif", DISC, dpi=(300, 300))).has_spacing
    for unit in ("inch", "pixel"):
        path = write_tiff(tmp_path / "a.tif", DISC, imagej=True, resolution=(72, 72), metadata={"unit": unit})
        assert not read_image(path).has_spacing


def test_nnunet_sidecar_gives_tiff_spacing(tmp_path):
    (tmp_path / "case.json").write_text('{"spacing": [5, 0.5, 0.25]}')
    for name in ("case_0000.tif", "case.tif"):
        assert read_image(write_tiff(tmp_path / name, VOLUME)).spacing == (5, 0.5, 0.25)
    (tmp_path / "case.json").write_text('{"spacing": [5, 0]}')
    with pytest.raises(FreqsegError, match=r"spacing in .*case\.json"):
        read_image(tmp_path / "case.tif")


def test_tiff_with_ambiguous_or_time_axes_raises(tmp_path):
    with pytest.raises(FreqsegError, match="does not tell slices"):
        read_image(write_tiff(tmp_path / "a.tif", np.stack([VOLUME] * 2)))
    with pytest.raises(TimeSeriesError):
        read_image(write_tiff(tmp_path / "a.tif", VOLUME, imagej=True, metadata={"axes": "TYX"}))


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"imagej": True}, {"ome": True}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_truncated_tiff_never_loses_slices_silently(tmp_path, options, compression):
    volume = np.random.default_rng(0).integers(0, 256, (8, 40, 40), np.uint8)
    path = write_tiff(tmp_path / "a.tif", volume, compression=compression, **options)
    data = path.read_bytes()
    for size in range(500, 12_000, 700):
        path.write_bytes(data[:size])
        with pytest.raises(FreqsegError, match="damaged"):
            read_image(path)


def test_header_that_claims_more_than_the_file_holds_raises(tmp_path):
    png = write_raster(tmp_path / "a.png", DISC).read_bytes()
    chunk = b"IHDR" + struct.pack(">II", 9000, 9000) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:])
    jpeg = write_raster(tmp_path / "a.jpg", DISC).read_bytes()
    (tmp_path / "a.jpg").write_bytes(
        jpeg.replace(struct.pack(">HH", *DISC.shape), struct.pack(">HH", 9000, 9000))
    )
    with tifffile.TiffFile(
        write_tiff(tmp_path / "a.tif", DISC, compression="zlib", metadata=None), mode="r+"
    ) as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[name].overwrite(30_000)
    for path in tmp_path.iterdir():
        with pytest.raises(FreqsegError, match="cannot hold"):
            read_image(path)
