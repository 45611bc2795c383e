import imagecodecs
import nibabel as nib
import numpy as np
import PIL.Image
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

import freqseg
from freqseg import FreqsegError, io, read_image
from freqseg.data.cases import load_case
from freqseg.data.layouts import find_dataset
from freqseg.geometry import align_to_grid
from freqseg.io.dicom_series import find_series
from freqseg.io.dicom_sources import create_dataset
from freqseg.io.image import TimeSeriesError
from freqseg.io.reading import is_rgb_image
from freqseg.io.scans import Scan, read_scan_frames

AXIAL = [1, 0, 0, 0, 1, 0]
TILTED = [1, 0, 0, 0, 0.96, 0.28]


def write_dicom(path, pixels, sop_class=uid.SecondaryCaptureImageStorage, **tags):
    dataset = create_dataset(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid())
    dataset.set_pixel_data(pixels, "RGB" if pixels.shape[-1] == 3 else "MONOCHROME2", 8 * pixels.itemsize)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return path


def list_series(directory):
    return find_series(sorted(directory.iterdir()))


def read_with_itk(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


def test_slices_are_sorted_by_position_and_rescaled_individually(tmp_path, write_series, slices):
    directory = write_series(tmp_path, get_tags=lambda i: {"RescaleSlope": i + 1, "RescaleIntercept": -i})
    image = read_image(directory)
    assert np.array_equal(image.array.T, [pixels * (i + 1) - i for i, pixels in enumerate(slices)])
    assert np.allclose(image.affine[:3], [[-0.8, 0, 0, -10], [0, -0.5, 0, -20], [0, 0, 2, 0]])


def test_rounded_positions_are_accepted_and_tilt_is_preserved(tmp_path, write_series):
    assert read_image(write_series(tmp_path, (0, 0.6, 1.3, 1.9, 2.5))).spacing[2] == 0.625
    image = read_image(write_series(tmp_path, ImageOrientationPatient=TILTED))
    assert np.allclose(image.affine @ [0, 2, 4, 1], [-10, -20.96, 8.28, 1]) and "tilt" in image.notes[0]


@pytest.mark.parametrize("is_tilted", [True, False])
def test_itk_opens_mask_and_its_grid_is_accepted(tmp_path, write_series, write_oblique_series, is_tilted):
    directory = tmp_path / "ct"
    write_series(directory, ImageOrientationPatient=TILTED) if is_tilted else write_oblique_series(
        directory, 1
    )
    image, expected = read_image(directory), read_with_itk(directory)
    io.write_mask(image.array > 500, image, tmp_path / "mask.nii.gz")
    actual = sitk.ReadImage(tmp_path / "mask.nii.gz")
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert getter(actual) == pytest.approx(getter(expected), abs=1e-4)
    mask = read_image(tmp_path / "mask.nii.gz")
    assert np.allclose(mask.affine, image.affine, atol=1e-5) and not mask.notes

    sitk.WriteImage(expected, tmp_path / "itk.nrrd")
    label = read_image(tmp_path / "itk.nrrd")
    aligned = align_to_grid(label.array, label.affine, image.spatial_shape, image.affine)
    assert np.array_equal(aligned, image.array)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heights": (0, 2, 6, 8, 10)}, r"missing slice.*s2 \(at 2.00 mm\) and s4 \(at 6.00 mm\)"),
        ({"heights": (0, 2, 0, 2)}, "time series"),
        ({"heights": (0, 2, 2, 4)}, "same position"),
        ({"get_tags": lambda i: {"ImageOrientationPatient": [i % 2, 1 - i % 2, 0, 0, 0, 1]}}, "mixed orient"),
        ({"Rows": 9000, "Columns": 9000}, "cannot hold"),
    ],
)
def test_irregular_series_raises_without_patient_name(tmp_path, write_series, options, message):
    with pytest.raises(FreqsegError, match=message) as caught:
        read_image(write_series(tmp_path, **options))
    assert "Jane" not in str(caught.value)


def test_modality_padding_value_and_patient_digest_are_read(tmp_path, write_series):
    def read(name, **tags):
        return io.read_scan(*io.find_scans([write_series(tmp_path / name, **tags)]))

    image = read("a", RescaleIntercept=-1024, PixelPaddingValue=-2000, PatientID="17")
    assert (image.modality, image.padding_value) == ("CT", -3024)
    assert image.patient_digest == read("b", PatientID="17 ").patient_digest
    assert image.patient_digest != read("c", PatientID="17", IssuerOfPatientID="other").patient_digest
    assert image.patient_digest not in repr(image)
    assert read("d", PatientID="").patient_digest is read("e", PatientID="Anonymous").patient_digest is None


def test_each_series_in_directory_is_a_scan_and_localizers_are_listed(tmp_path, write_series):
    directory = write_series(tmp_path / "exam", prefix="a", SeriesNumber=2)
    write_series(directory, (0, 2, 4), prefix="b", SeriesNumber=3)
    write_series(directory, (0,), prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    scans = io.find_scans([directory])
    assert [scan.output_name for scan in scans] == ["exam_series2.nii.gz", "exam_series3.nii.gz"]
    image = io.read_scan(scans[1])
    assert image.spatial_shape == (7, 6, 3) and "scout0" in image.notes[0]
    with pytest.raises(FreqsegError, match=r"series 2 .*series 3"):
        read_image(directory)


def test_localizers_and_screen_captures_are_auxiliary(tmp_path, write_series, slices):
    assert list_series(write_series(tmp_path / "a", SeriesDescription="3-Pl Loc SSFSE"))[0].is_auxiliary
    assert not list_series(write_series(tmp_path / "b", SeriesDescription="local recurrence"))[0].is_auxiliary
    assert find_series([write_dicom(tmp_path / "dose.dcm", slices[0], Modality="CT")])[0].is_auxiliary
    assert not find_series([write_dicom(tmp_path / "film.dcm", slices[0], Modality="CR")])[0].is_auxiliary


@pytest.mark.parametrize(
    ("keyword", "values", "suffixes"),
    [
        ("EchoTime", (2.3, 4.6), ["_echo1", "_echo2"]),
        ("DiffusionBValue", (0, 800), ["_b0", "_b800"]),
        ("ImageType", (["DERIVED", "PRIMARY", "FAT"], ["DERIVED", "PRIMARY", "WATER"]), ["_fat", "_water"]),
    ],
)
def test_series_is_split_by_contrast(tmp_path, write_series, keyword, values, suffixes):
    for prefix, value in zip("ba", values, strict=True):
        write_series(tmp_path, prefix=prefix, SeriesInstanceUID="1.2", **{keyword: value})
    volumes = list_series(tmp_path)
    assert [volume.suffix for volume in volumes] == suffixes
    assert [{path.name[0] for path in volume.paths} for volume in volumes] == [{"b"}, {"a"}]


def test_slices_with_distinct_series_uids_are_joined_only_into_a_regular_stack(
    tmp_path, write_series, slices
):
    def get_tags(index):
        return {"SeriesInstanceUID": f"1.{index}"}

    assert np.array_equal(read_image(write_series(tmp_path / "a", get_tags=get_tags)).array.T, slices)
    assert len(list_series(write_series(tmp_path / "b", (0, 3, 11, 12, 40), get_tags=get_tags))) == 5
    patients = write_series(tmp_path / "c", get_tags=lambda i: get_tags(i) | {"PatientID": f"p{i}"})
    assert len(list_series(patients)) == 5
    with pytest.raises(FreqsegError, match="missing slice"):
        read_image(write_series(tmp_path / "d", (0, 2, 4, 8, 10), get_tags=get_tags))


def test_dynamic_series_is_read_by_frame_in_temporal_order(tmp_path, write_series, slices):
    for prefix, time in zip("abc", (2, 0, 1), strict=True):
        write_series(tmp_path, prefix=prefix, pixels=slices + time, SeriesInstanceUID="1.2", TriggerTime=time)
    frames = read_scan_frames(*io.find_scans([tmp_path]))
    assert np.array_equal([frame.array.T for frame in frames], [slices, slices + 1, slices + 2])
    assert frames[0].spacing == pytest.approx((0.8, 0.5, 2))


def test_color_ultrasound_loop_is_read_as_grey_frames(dicom_samples):
    path = dicom_samples / "examples_ybr_color.dcm"
    with pytest.raises(TimeSeriesError):
        read_image(path)
    frames = read_scan_frames(Scan("loop", (path,), "loop.nii.gz", channels=1, is_series=True))
    luma = pydicom.pixels.pixel_array(path, raw=True)[..., 0]
    assert np.abs(np.array([frame.array for frame in frames], float) - luma).mean() < 0.5


def test_grey_frame_stored_as_rgb_has_one_channel(tmp_path, slices):
    rgb = np.dstack([slices[0].astype(np.uint8)] * 3)
    path = write_dicom(tmp_path / "a.dcm", rgb)
    assert np.array_equal(read_image(path).array, rgb[..., 0]) and not is_rgb_image(path)
    rgb[0, 0] = (255, 0, 0)
    assert is_rgb_image(write_dicom(path, rgb))


def test_spect_geometry_is_read_from_detector_sequence(tmp_path, slices):
    detector = create_dataset(ImagePositionPatient=[-5, -7, 90], ImageOrientationPatient=AXIAL)
    tags = {"Modality": "NM", "PixelSpacing": [2, 3], "DetectorInformationSequence": [detector]}
    tags |= {"SpacingBetweenSlices": -4, "SliceVector": [1, 2, 3, 4, 5]}
    image = read_image(write_dicom(tmp_path / "a.dcm", slices, ImageType=["A", "B", "RECON TOMO"], **tags))
    assert np.array_equal(image.array.T, slices[::-1])
    assert np.allclose(image.affine[:3], [[-3, 0, 0, 5], [0, -2, 0, 7], [0, 0, 4, 74]])
    projections = read_image(write_dicom(tmp_path / "b.dcm", slices, ImageType=["A", "B", "TOMO"], **tags))
    assert not projections.has_position


def test_ultrasound_spacing_comes_from_consistent_2d_regions(tmp_path, slices):
    def read(*regions):
        keywords = ("RegionSpatialFormat", "PhysicalUnitsXDirection", "PhysicalDeltaX", "PhysicalDeltaY")
        items = [
            create_dataset(PhysicalUnitsYDirection=3, **dict(zip(keywords, r, strict=True))) for r in regions
        ]
        return read_image(write_dicom(tmp_path / "a.dcm", slices[0], SequenceOfUltrasoundRegions=items))

    image = read((2, 4, 0.005, 0.1), (1, 3, 0.02, 0.03))  # The first is M-mode, whose x axis is time.
    assert image.has_spacing and image.spacing == pytest.approx((0.3, 0.2))
    assert not read((1, 3, 0.02, 0.02), (1, 3, 0.04, 0.04)).has_spacing


def test_monochrome1_is_inverted_as_in_itk(tmp_path, write_series):
    path = write_series(tmp_path, (0,), PhotometricInterpretation="MONOCHROME1", PixelRepresentation=0) / "s0"
    assert np.array_equal(read_image(path).array, sitk.GetArrayFromImage(sitk.ReadImage(path))[0])


@pytest.mark.parametrize(
    "name",
    [
        "MR_small_RLE",
        "MR_small_jp2klossless",
        "MR_small_jpeg_ls_lossless",
        "MR_small_bigendian",
        "SC_rgb_jpeg_gdcm",
    ],
)
def test_compressed_sample_equals_its_original(dicom_samples, name):
    original = pydicom.dcmread(dicom_samples / ("MR_small.dcm" if "MR" in name else "SC_rgb_rle.dcm"))
    assert np.array_equal(read_image(dicom_samples / f"{name}.dcm").array, original.pixel_array)


def write_encapsulated(path, pixels, transfer_syntax, encode):
    dataset = pydicom.dcmread(write_dicom(path, pixels))
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(frame)) for frame in pixels])
    dataset["PixelData"].VR = "OB"
    dataset.save_as(path)
    return path


@pytest.mark.parametrize(
    ("transfer_syntax", "encode"),
    [
        (uid.HTJ2KLossless, lambda frame: imagecodecs.htj2k_encode(frame, reversible=True)),
        (uid.JPEG2000Lossless, lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k")),
        (uid.JPEGLSLossless, lambda frame: imagecodecs.jpegls_encode(frame.view(np.uint16))),
        (
            uid.JPEGLosslessSV1,
            lambda frame: imagecodecs.ljpeg_encode(frame.view(np.uint16), bitspersample=16),
        ),
    ],
)
def test_signed_frames_survive_lossless_compression(tmp_path, transfer_syntax, encode):
    pixels = np.random.default_rng(0).integers(-1024, 2000, (2, 40, 48), np.int16)
    path = write_encapsulated(tmp_path / "a.dcm", pixels, transfer_syntax, encode)
    assert np.array_equal(read_image(path).array, pixels)


def test_unsupported_transfer_syntax_is_named(tmp_path, slices):
    with pytest.raises(FreqsegError, match=r"MPEG2.*cannot decode"):
        read_image(write_encapsulated(tmp_path / "a.dcm", slices, uid.MPEG2MPML, bytes))


def test_enhanced_multi_frame_file_equals_its_series(tmp_path, write_series):
    hd = pytest.importorskip("highdicom")
    directory = write_series(tmp_path / "classic", get_tags=lambda i: {"RescaleIntercept": -i})
    headers = [pydicom.dcmread(path) for path in sorted(directory.iterdir())]
    hd.legacy.LegacyConvertedEnhancedCTImage(headers, "1.2", 1, "1.3", 1).save_as(tmp_path / "a.dcm")
    actual, expected = read_image(tmp_path / "a.dcm"), read_image(directory)
    assert np.array_equal(actual.array, expected.array) and np.allclose(actual.affine, expected.affine)


@pytest.mark.parametrize("axis_codes", ["LPS", "RAS", "LIA", "PIR", "SRP", "ALI"])
def test_mask_is_independent_of_series_orientation(tmp_path, write_nifti_as_series, slices, axis_codes):
    original = nib.Nifti1Image(slices, nib.affines.from_matvec(np.diag([1.0, 2, 3]), [10, -20, 30]))
    transform = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", axis_codes)))
    (scan,) = io.find_scans([write_nifti_as_series(tmp_path / "ct", original.as_reoriented(transform))])
    image = io.read_scan(scan)
    io.write_mask(image.array > 500, image, tmp_path / scan.output_name)
    actual = nib.as_closest_canonical(nib.load(tmp_path / "ct.nii.gz"))
    assert np.array_equal(actual.dataobj, slices > 500) and np.allclose(actual.affine, original.affine)


def test_mask_of_square_slice_is_scored_against_png(tmp_path, write_series, slices):
    image = read_image(write_series(tmp_path / "ct", (0,), pixels=slices[..., :6]))
    io.write_mask(image.array > 500, image, tmp_path / "a.nii.gz")
    PIL.Image.fromarray(slices[0, :, :6] > 500).save(tmp_path / "a.png")
    assert freqseg.evaluate(tmp_path / "a.nii.gz", tmp_path / "a.png").mean.dice == 1


@pytest.mark.parametrize(
    ("scan_pattern", "label_pattern"),
    [("{}/DICOM", "{}/mask"), ("{}", "{}/mask"), ("{}", "{}_seg"), ("images/{}", "labels/{}")],
)
def test_labels_are_found_beside_their_series(tmp_path, write_series, slices, scan_pattern, label_pattern):
    for name, threshold in (("a", 300), ("b", 600)):
        image = read_image(write_series(tmp_path / scan_pattern.format(name)))
        io.write_mask(image.array > threshold, image, tmp_path / f"{label_pattern.format(name)}.nii.gz")
    dataset = find_dataset(tmp_path)
    assert not dataset.problems and [case.name for case in dataset.cases] == ["a", "b"]
    assert np.array_equal(load_case(dataset.cases[1])[1].T, slices > 600)
    assert [scan.name for scan in io.find_scans([tmp_path])] == ["a", "b"]
