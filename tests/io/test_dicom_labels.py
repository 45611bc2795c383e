"""Reading and writing RTSTRUCT and SEG."""

import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

import freqseg
from freqseg import FreqsegError, io, read_image
from freqseg.io.dicom_sources import create_dataset
from freqseg.io.reading import read_file
from freqseg.io.segments import Segment, create_segments
from freqseg.io.writing import check_dicom_seg_support, write_dicom_seg, write_rtstruct

NAMES = {0: "background", 10: "liver", 205: "Läsion"}


@pytest.fixture
def hd():
    return pytest.importorskip("highdicom")


@pytest.fixture(params=[write_rtstruct, write_dicom_seg])
def write_label(request):
    if request.param is write_dicom_seg:
        pytest.importorskip("highdicom")
    return request.param


@pytest.fixture
def image(tmp_path, write_series):
    return read_image(write_series(tmp_path / "case/ct"))


def create_random_mask(image):
    return np.random.default_rng(0).choice(list(NAMES), image.spatial_shape, p=[0.2, 0.7, 0.1])


def select_structure(label, name):
    (value,) = (value for value, label_name in label.label_names.items() if label_name == name)
    return (label.array.reshape(*label.spatial_shape, -1) == value).any(axis=-1)


def write_contours(path, image, structures, **tags):
    """`structures` maps each name to (geometric type, voxel indices) pairs."""
    dataset = create_dataset(SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID="1.2", Modality="RTSTRUCT")
    dataset.update({"StructureSetROISequence": [], "ROIContourSequence": [], **tags})
    for number, (name, contours) in enumerate(structures.items(), start=1):
        items = [
            create_dataset(
                ContourGeometricType=geometric_type,
                ContourData=(nib.affines.apply_affine(image.affine, points) * [-1, -1, 1])
                .round(4)
                .ravel()
                .tolist(),
            )
            for geometric_type, points in contours
        ]
        dataset.StructureSetROISequence.append(create_dataset(ROINumber=number, ROIName=name))
        dataset.ROIContourSequence.insert(
            0, create_dataset(ReferencedROINumber=number, ContourSequence=items)
        )
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


def find_validation_errors(path):
    report = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr
    assert {"RTStructureSet", "Segmentation"} & {*report.split()}
    return [line for line in report.splitlines() if line.startswith("Error")]


def create_rectangle(height, geometric_type="CLOSED_PLANAR", start=0.6, stop=4.4):
    vertices = [(start, 1.2), (stop, 1.2), (stop, 3.9), (start, 3.9)]
    return geometric_type, [(*corner, height) for corner in vertices]


def test_contours_are_rasterized_on_oblique_series(tmp_path, write_oblique_series):
    image = read_image(write_oblique_series(tmp_path / "mr"))
    structures = {
        "box": [create_rectangle(1), create_rectangle(2), create_rectangle(7)],
        "xor": [create_rectangle(2, "CLOSEDPLANAR_XOR"), create_rectangle(2, "CLOSEDPLANAR_XOR", 2.5, 6.5)],
        "isocentre": [("POINT", [(1, 1, 1.5)])],
        "empty": [],
    }
    label = read_file(write_contours(tmp_path / "rs.dcm", image, structures), as_label=True, grid=image)
    assert label.label_names == {1: "box", 2: "xor", 4: "empty"} and label.has_layers
    box, xor = np.zeros((2, *image.spatial_shape), bool)
    box[1:5, 2:4, 1:3] = xor[[1, 2, 5, 6], 2:4, 2] = True
    assert np.array_equal(select_structure(label, "box"), box)
    assert np.array_equal(select_structure(label, "xor"), xor)
    assert "1 slices beyond" in label.notes[0]


@pytest.mark.parametrize(
    ("contours", "tags", "message"),
    [
        ([create_rectangle(1.5)], {}, "between or across"),
        ([("CLOSED_PLANAR", [(0, 0, 0), (4, 0, 2), (4, 4, 3)])], {}, "between or across"),
        ([create_rectangle(9)], {}, "outside the scan"),
        ([create_rectangle(height) for height in (0, 2, 4, 6)], {}, "one slice in 2"),
        ([create_rectangle(1)], {"FrameOfReferenceUID": "9.9"}, "another scan"),
    ],
)
def test_contours_from_another_series_raise(tmp_path, image, contours, tags, message):
    with pytest.raises(FreqsegError, match=message):
        read_file(
            write_contours(tmp_path / "rs.dcm", image, {"a": contours}, **tags), as_label=True, grid=image
        )


def test_written_label_reads_back_with_overlapping_regions(tmp_path, write_oblique_series, write_label):
    image = read_image(write_oblique_series(tmp_path / "case/mr"))
    mask, path = create_random_mask(image), tmp_path / "case/label/a.dcm"
    write_label(
        mask, image, path, [Segment("whole", (10, 205)), Segment("core", (205,)), Segment("none", (3,))]
    )
    label = read_file(path, as_label=True)  # The series is found in the sibling directory.
    assert np.array_equal(select_structure(label, "whole"), mask > 0)
    assert np.array_equal(select_structure(label, "core"), mask == 205)
    assert not select_structure(label, "none").any() and np.array_equal(label.affine, image.affine)


@pytest.mark.parametrize("heights", [(0, 2, 4, 6, 8), (3,)])
def test_label_is_placed_on_reoriented_grid_of_tilted_series(tmp_path, write_series, write_label, heights):
    image = read_image(
        write_series(tmp_path / "ct", heights, ImageOrientationPatient=[1, 0, 0, 0, 0.96, 0.28])
    )
    mask = create_random_mask(image)
    write_label(mask, image, tmp_path / "a.dcm", NAMES)
    volume = nib.Nifti1Image(np.atleast_3d(mask).astype(np.uint8), image.affine)
    volume.as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "grid.nii")
    grid = read_image(tmp_path / "grid.nii")
    label = read_file(tmp_path / "a.dcm", as_label=True, grid=grid)
    assert not label.has_layers and np.array_equal(select_structure(label, "Läsion"), grid.array == 205)


def test_rtstruct_without_its_series_raises(tmp_path, image):
    write_rtstruct(create_random_mask(image), image, tmp_path / "x/y/z/rs.dcm", NAMES)
    with pytest.raises(FreqsegError, match="series that it was drawn on is not"):
        read_file(tmp_path / "x/y/z/rs.dcm", as_label=True)


def test_seg_without_its_series_spans_its_frames(tmp_path, image, hd):
    mask = (image.array > 500) * np.array([0, 1, 0, 1, 0])
    write_dicom_seg(mask, image, tmp_path / "x/y/z/seg.dcm", {1: "bone"})
    label = read_file(tmp_path / "x/y/z/seg.dcm", as_label=True)
    assert np.array_equal(label.array, mask[..., 1:4])
    assert np.allclose(label.affine @ [2, 1, 0, 1], image.affine @ [2, 1, 1, 1])


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_each_seg_type_is_read_without_highdicom(tmp_path, image, slices, hd, monkeypatch, segmentation_type):
    code = pydicom.sr.coding.Code("85756007", "SCT", "Tissue")
    pixels = slices / 1000 if segmentation_type == "FRACTIONAL" else (slices >= 500).astype(np.uint8)
    sources = list(map(pydicom.dcmread, image.header.paths))
    description = hd.seg.SegmentDescription(1, "bone", code, code, "MANUAL")
    seg = hd.seg.Segmentation(sources, pixels, segmentation_type, [description], "1.2", 1, "1.3", 1, *"abcd")
    del seg.ReferencedSeriesSequence
    seg.save_as(tmp_path / "case/seg.dcm")
    monkeypatch.setitem(sys.modules, "highdicom", None)
    label = read_file(tmp_path / "case/seg.dcm", as_label=True)
    assert label.label_names == {1: "bone"} and np.array_equal(label.array.T, slices >= 500)
    with pytest.raises(FreqsegError, match="dicom-seg"):
        check_dicom_seg_support()


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy")
def test_written_label_passes_dciodvfy(tmp_path, image, write_label):
    write_label(create_random_mask(image), image, tmp_path / "a.dcm", NAMES | {7: "empty"})
    assert not find_validation_errors(tmp_path / "a.dcm")


@pytest.mark.skipif(not shutil.which("plastimatch"), reason="needs plastimatch")
def test_plastimatch_reproduces_mask_from_rtstruct(tmp_path, write_oblique_series):
    image = read_image(write_oblique_series(tmp_path / "mr"))
    mask = create_random_mask(image)
    io.write_mask(mask, image, tmp_path / "grid.nrrd")
    write_rtstruct(mask, image, tmp_path / "rs.dcm", NAMES)
    command = "plastimatch convert --input rs.dcm --fixed grid.nrrd --output-prefix out --prefix-format nrrd"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    assert np.array_equal(
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out/liver.nrrd")).T > 0, mask == 10
    )


@pytest.mark.parametrize("threshold", [500, 9999])
def test_highdicom_reads_seg_onto_its_series(tmp_path, image, hd, threshold):
    mask = np.where(image.array > threshold, 10 + 195 * (image.array % 2), 0)
    write_dicom_seg(mask, image, tmp_path / "seg.dcm", NAMES)
    seg = hd.seg.segread(tmp_path / "seg.dcm")
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["liver", "Läsion"]
    for source in map(pydicom.dcmread, image.header.paths):
        actual = seg.get_pixels_by_source_instance([source.SOPInstanceUID], combine_segments=True)[0]
        assert np.array_equal(actual, (source.pixel_array > threshold) * (1 + source.pixel_array % 2))


@pytest.mark.parametrize("has_shared_geometry", [True, False])
def test_highdicom_reads_seg_onto_multi_frame_file(tmp_path, image, slices, hd, has_shared_geometry):
    headers = list(map(pydicom.dcmread, image.header.paths))
    source = hd.legacy.LegacyConvertedEnhancedCTImage(headers, "1.2", 1, "1.3", 1)
    order = [3, 0, 4, 2, 1]  # Neither along the normal nor against it.
    source.PixelData = source.pixel_array[order].tobytes()
    source.PerFrameFunctionalGroupsSequence = [source.PerFrameFunctionalGroupsSequence[i] for i in order]
    for keyword in () if has_shared_geometry else ("PixelMeasuresSequence", "PlaneOrientationSequence"):
        element = source.SharedFunctionalGroupsSequence[0].pop(keyword)  # As Philips stores them.
        for group in source.PerFrameFunctionalGroupsSequence:
            group.add(element)
    source.save_as(tmp_path / "a.dcm")
    image = read_image(tmp_path / "a.dcm")
    assert np.array_equal(image.array.T, slices)
    write_dicom_seg((image.array > 500).astype(np.uint8), image, tmp_path / "seg.dcm", {1: "bone"})
    seg = hd.seg.segread(tmp_path / "seg.dcm")
    actual = seg.get_pixels_by_source_frame(source.SOPInstanceUID, [1, 2, 3, 4, 5], combine_segments=True)
    assert np.array_equal(actual, pydicom.dcmread(tmp_path / "a.dcm").pixel_array > 500)


def test_label_of_spect_reads_back(tmp_path, write_series, slices, write_label):
    source = pydicom.dcmread(write_series(tmp_path / "ct", (0,)) / "s0")
    detector = create_dataset()
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient"):
        detector.add(source.pop(keyword))
    source.update({"SOPClassUID": uid.NuclearMedicineImageStorage, "Modality": "NM", "NumberOfFrames": 5})
    source.update({"ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO"], "SpacingBetweenSlices": -4})
    source.update({"DetectorInformationSequence": [detector], "PixelData": slices.tobytes()})
    source.save_as(tmp_path / "spect.dcm")
    image = read_image(tmp_path / "spect.dcm")
    write_label(image.array > 500, image, tmp_path / "a.dcm", {1: "uptake"})
    assert np.array_equal(read_file(tmp_path / "a.dcm", as_label=True, grid=image).array, image.array > 500)


def test_seg_pixel_measures_come_from_positions(tmp_path, write_series, hd):
    image = read_image(write_series(tmp_path / "ct", SpacingBetweenSlices=7))
    write_dicom_seg(create_random_mask(image), image, tmp_path / "seg.dcm", NAMES)
    (measures,) = (
        pydicom.dcmread(tmp_path / "seg.dcm").SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    )
    assert (measures.SpacingBetweenSlices, measures.PixelSpacing) == (2, [0.5, 0.8])


@pytest.mark.parametrize(
    "sop_class",
    [
        uid.DigitalXRayImageStorageForPresentation,
        uid.UltrasoundImageStorage,
        uid.UltrasoundMultiFrameImageStorage,
    ],
)
def test_seg_is_written_without_frame_of_reference(tmp_path, dicom_samples, hd, sop_class):
    source = pydicom.dcmread(dicom_samples / "examples_rgb_color.dcm")
    source.SOPClassUID = sop_class
    source.save_as(tmp_path / "a.dcm")
    image = read_image(tmp_path / "a.dcm")
    mask = (image.array[..., 0] > 100).astype(np.uint8)
    write_dicom_seg(mask, image, tmp_path / "seg.dcm", {1: "bone"})
    assert np.array_equal(pydicom.dcmread(tmp_path / "seg.dcm").pixel_array, mask)
    assert np.array_equal(read_file(tmp_path / "seg.dcm", as_label=True).array, mask)
    assert not shutil.which("dciodvfy") or not find_validation_errors(tmp_path / "seg.dcm")
    with pytest.raises(FreqsegError, match="no position"):
        write_rtstruct(mask, image, tmp_path / "rs.dcm", {1: "bone"})


def test_segments_get_names_colors_and_codes(tmp_path, image, hd):
    description_path = tmp_path / "segments.toml"
    description_path.write_text('[3]\nname = "Stent"\ncolor = "#0000FF"\ncode = "SCT:65818007:Stent"\n')
    segments = create_segments({0: "0", 1: "Kidney_L", 2: "2", 3: "3"}, description_path)
    write_dicom_seg(image.array % 4, image, tmp_path / "seg.dcm", segments)
    items = hd.seg.segread(tmp_path / "seg.dcm").SegmentSequence
    assert [item.SegmentLabel for item in items] == ["Kidney_L", "Class 2", "Stent"]
    assert [item.segmented_property_type.value for item in items] == ["64033007", "85756007", "65818007"]
    assert len({tuple(item.RecommendedDisplayCIELabValue) for item in items}) == 3
    write_rtstruct(image.array % 4, image, tmp_path / "rs.dcm", segments)
    assert pydicom.dcmread(tmp_path / "rs.dcm").ROIContourSequence[2].ROIDisplayColor == [0, 0, 255]


@pytest.mark.parametrize(
    ("text", "message"),
    [("[spleen]", "no class"), ('[liver]\ncolor = "red"', "liver.color"), ('[10]\ncolour = ""', "'color'")],
)
def test_invalid_segment_description_raises(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(FreqsegError, match=message):
        create_segments(NAMES, tmp_path / "a.toml")


def test_patient_name_in_japanese_character_set_is_preserved(tmp_path, write_series, write_label):
    tags = {"SpecificCharacterSet": "ISO 2022 IR 13", "PatientName": "ﾔﾏﾀﾞ^ﾀﾛｳ"}
    image = read_image(write_series(tmp_path / "ct", get_tags=lambda _: tags))
    write_label(create_random_mask(image), image, tmp_path / "a.dcm", NAMES)
    assert pydicom.dcmread(tmp_path / "a.dcm").PatientName == tags["PatientName"]


def test_malformed_identifiers_reach_no_warning_or_log(tmp_path, write_series, write_label, caplog, recwarn):
    keywords = (
        "PatientID",
        "SeriesInstanceUID",
        "StudyInstanceUID",
        "FrameOfReferenceUID",
        "PatientBirthDate",
    )
    tags = dict.fromkeys(keywords, "Jane" * 20)
    directory = write_series(tmp_path / "case/ct", PatientSex="U", StudyDate="00000000", **tags)
    caplog.clear()
    recwarn.clear()
    image = io.read_scan(*io.find_scans([directory]))
    write_label(create_random_mask(image), image, tmp_path / "case/a.dcm", NAMES)
    label = read_file(tmp_path / "case/a.dcm", as_label=True)
    assert "Jane" not in f"{caplog.text} {[str(warning.message) for warning in recwarn]} {image} {label}"


def test_missing_frame_of_reference_is_named(tmp_path, write_series, write_label):
    image = read_image(write_series(tmp_path / "ct", FrameOfReferenceUID=""))
    with pytest.raises(FreqsegError, match="no FrameOfReferenceUID"):
        write_label(create_random_mask(image), image, tmp_path / "a.dcm", NAMES)


def test_predicted_seg_matches_nifti_mask(tmp_path, write_nifti_as_series, small_model, small_sites, hd):
    nifti_path = min((small_sites["source"] / "images").iterdir())
    directory = write_nifti_as_series(tmp_path / "mr", nib.load(nifti_path))
    results = freqseg.predict(small_model, [nifti_path, directory], tmp_path / "out", dicom_seg=True)
    expected, actual = (np.asarray(nib.load(result.mask).dataobj) for result in results)
    assert expected.any() and np.array_equal(actual, expected)
    uids = [pydicom.dcmread(directory / f"{index}.dcm").SOPInstanceUID for index in range(expected.shape[2])]
    seg = hd.seg.segread(tmp_path / "out/dicom-seg/mr.dcm")
    pixels = seg.get_pixels_by_source_instance(
        uids, combine_segments=True, assert_missing_frames_are_empty=True
    )
    assert np.array_equal(pixels, expected.T)


def test_failed_seg_keeps_mask_and_removes_stale_seg(
    tmp_path, write_nifti_as_series, small_model, small_sites, hd
):
    nifti_path = min((small_sites["source"] / "images").iterdir())
    directory = write_nifti_as_series(tmp_path / "mr", nib.load(nifti_path))
    freqseg.predict(small_model, directory, tmp_path / "out", dicom_seg=True)
    for path in directory.iterdir():
        header = pydicom.dcmread(path)
        del header.FrameOfReferenceUID
        header.save_as(path)
    (result,) = freqseg.predict(small_model, directory, tmp_path / "out", dicom_seg=True)
    assert "FrameOfReferenceUID" in result.error and result.mask.exists() and result.trust
    assert not (tmp_path / "out/dicom-seg/mr.dcm").exists()
    assert "failed" not in (tmp_path / "out/trust.csv").read_text()


@pytest.mark.filterwarnings("ignore")
def test_truncated_label_raises(tmp_path, image, write_label):
    path = tmp_path / "a.dcm"
    write_label(create_random_mask(image), image, path, NAMES)
    data = path.read_bytes()
    for size in np.random.default_rng(0).integers(200, len(data) * 0.9, 40):
        path.write_bytes(data[:size])
        with pytest.raises(FreqsegError):
            read_file(path, as_label=True, grid=image)


def test_structure_without_contours_is_not_scored_as_absent(tmp_path, image):
    mask = create_random_mask(image)
    write_rtstruct(mask, image, tmp_path / "case/predicted.dcm", NAMES)
    write_rtstruct(np.where(mask == 205, 0, mask), image, tmp_path / "case/reference.dcm", NAMES)
    scores = freqseg.evaluate(tmp_path / "case/predicted.dcm", tmp_path / "case/reference.dcm")
    assert {scores.class_name(value): row.dice for value, row in scores.by_class.items()} == {"liver": 1}
