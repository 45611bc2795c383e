import pytest
from pydicom import uid

from freqseg import FreqsegError
from freqseg.data.layouts import find_dataset


@pytest.fixture
def write_label(write_dicom):
    """Write the header of a label file that refers to the series of `header` in one way."""

    def write(name, header, reference="series"):
        rtstruct = {"SOPClassUID": uid.RTStructureSetStorage, "Modality": "RTSTRUCT"}
        seg = {"SOPClassUID": uid.SegmentationStorage, "Modality": "SEG"}
        series = [{"SeriesInstanceUID": header.SeriesInstanceUID}]
        contour = {"ContourImageSequence": [{"ReferencedSOPInstanceUID": header.SOPInstanceUID}]}
        frame = {"RTReferencedStudySequence": [{"RTReferencedSeriesSequence": series}]}
        tags = {
            "series": rtstruct | {"ReferencedFrameOfReferenceSequence": [frame]},
            "instance": rtstruct | {"ROIContourSequence": [{"ContourSequence": [contour]}]},
            "seg": seg | {"ReferencedSeriesSequence": series},
            "frame": seg,
        }[reference]
        write_dicom(name, FrameOfReferenceUID=header.FrameOfReferenceUID, **tags)

    return write


def list_pairs(root):
    dataset = find_dataset(root)
    assert not dataset.problems
    return sorted(
        (case.scan.paths[0].parent.relative_to(root).as_posix(), case.label.relative_to(root).as_posix())
        for case in dataset.cases
    )


@pytest.mark.parametrize(
    ("series", "label", "reference"),
    [
        ("{}", "{}/RS.dcm", "instance"),
        ("{}", "{}/rt/RS0001", "series"),
        ("{}/series", "{}/seg.dcm", "frame"),
        ("{}/study/2-MR", "{}/study/300-Segmentation/1-1.dcm", "seg"),
        ("images/{}", "labels/RS.{}.plan.dcm", "series"),
        ("images/{}", "labels/{}/RS.dcm", "instance"),
    ],
)
def test_label_is_paired_with_the_series_it_refers_to(
    tmp_path, write_series, write_label, series, label, reference
):
    expected = [(series.format(case), label.format(case)) for case in "ab"]
    for directory, name in expected:
        write_label(name, write_series(directory), reference)
    assert list_pairs(tmp_path) == expected


@pytest.mark.parametrize("reference", ["series", "instance", "seg"])
def test_series_without_a_label_is_named_and_not_used(tmp_path, write_series, write_label, reference):
    write_series("a/T1", FrameOfReferenceUID="2.25.1")
    write_label("a/T1/RS.dcm", write_series("a/T2", FrameOfReferenceUID="2.25.1"), reference)
    assert list_pairs(tmp_path) == [("a/T2", "a/T1/RS.dcm")]
    assert find_dataset(tmp_path).notes == ("These series have no RTSTRUCT or SEG, and are not used: a_T1.",)


def test_equal_uids_are_resolved_by_directory(tmp_path, write_series, write_label):
    for case in "ab":
        write_label(f"{case}/seg.dcm", write_series(f"{case}/MR", FrameOfReferenceUID="2.25.1"), "frame")
    assert list_pairs(tmp_path) == [("a/MR", "a/seg.dcm"), ("b/MR", "b/seg.dcm")]


def test_ambiguous_pairs_are_reported(tmp_path, write_series, write_label):
    write_series("a/T1", FrameOfReferenceUID="2.25.1")
    write_label("a/seg.dcm", write_series("a/T2", FrameOfReferenceUID="2.25.1"), "frame")
    header = write_series("b")
    write_label("b/RS1.dcm", header)
    write_label("b/RS2.dcm", header)
    with pytest.raises(
        FreqsegError, match=r"(?s)seg.dcm fits the series of each of .*T1.*T2.*RS1.dcm, .*RS2"
    ):
        find_dataset(tmp_path)
