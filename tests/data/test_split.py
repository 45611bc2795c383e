import numpy as np
import pytest

from freqseg import FreqsegError
from freqseg.data.grouping import link_cases
from freqseg.data.layouts import find_dataset
from freqseg.data.patients import infer_patients
from freqseg.data.pooling import pool_datasets
from freqseg.data.split import select_fold_cases, select_validation_cases
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.recipe import Split

MASK = np.pad(np.ones((1, 2, 3), np.uint8), 1)


def list_folds(dataset, fold_count):
    """Return the case names of each fold. With as many folds as groups, these are the groups."""
    analyses = (
        DatasetAnalysis.from_dataset(dataset, Split(folds=fold_count, fold=index), 0)
        for index in range(fold_count)
    )
    return sorted(" ".join(case.name for case in analysis.validation) for analysis in analyses)


@pytest.fixture
def read_csv(tmp_path, write_volumes):
    write_volumes("m.nii", MASK)

    def read(header, *rows):
        (tmp_path / "cases.csv").write_text("\n".join([f"label,{header}", *(f"m.nii,{row}" for row in rows)]))
        return find_dataset(tmp_path / "cases.csv")

    return read


def test_shared_keys_chain_into_one_group():
    groups = link_cases(["ann", "ann", "bo", "cy", "di"], ["x", "y", "y", None, None])
    assert groups.tolist() == [0, 0, 0, 1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_validation_takes_whole_groups_and_leaves_every_class_in_training(seed):
    groups = np.arange(20) // 2
    label_values = [(0, 1, 2) if index == 7 else (0, 1) for index in range(20)]
    indices = select_validation_cases(groups, label_values, 0.3, seed)
    assert len(indices) == 6
    assert len(set(groups[indices])) == 3
    assert 7 not in indices


def test_single_patient_is_not_held_out():
    assert select_validation_cases(np.zeros(3, int), [(0, 1)] * 3, 0.5, 0) == []


def test_folds_partition_the_groups():
    groups = np.arange(14) // 2
    folds = [select_fold_cases(groups, 3, index) for index in range(3)]
    assert sorted(index for fold in folds for index in fold) == list(range(14))
    assert sorted(len(set(groups[fold])) for fold in folds) == [2, 2, 3]
    with pytest.raises(FreqsegError, match="7 patients"):
        select_fold_cases(groups, 8, 0)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("Image_01L|Image_01R|Image_02L", [0, 0, 2]),
        ("7_left|7_right|8_left", [0, 0, 2]),
        ("a_ED_slice1|a_ES_slice2|b_frame01", [0, 0, 2]),
        ("sub-01_ses-1_T1w|sub-01_ses-2_T2w|sub-02_T1w", [0, 0, 2]),
        ("heart_slice1|heart_slice2|heart_slice3", [0, 1, 2]),
        ("hip_001|hip_002|hip_003", [0, 1, 2]),
        ("site1_01|site1_02|site2_01", [0, 1, 2]),
        ("k_1_1|k_2_1|a|b|c|d", [0, 1, 2, 3, 4, 5]),
        ("A_000_0|A_001_0|B_000_0", [0, 1, 2]),
        ("he_x0_y0|he_x512_y0|ihc_x0_y0", [0, 0, 2]),
        ("he_r1c1|he_r1c2|ihc_r1c1", [0, 0, 2]),
        ("he_0_0|he_448_224|ihc_0_224", [0, 0, 2]),
        ("he_tile_0_1|he_tile_1_1|ihc_tile_0_1", [0, 0, 2]),
        ("he [x=0,y=0,w=9,h=9]|he [x=9,y=0,w=9,h=9]|ihc [x=0,y=0,w=9,h=9]", [0, 0, 2]),
        ("slideA_1|slideA_2|slideB_1", [0, 0, 2]),
        ("TCGA-18-5592-01Z|TCGA-18-5592-11A|TCGA-18-5593-01Z", [0, 0, 2]),
        ("a_0_1|a_1_1|b_0_1|c_0_1|d_0_1|e_0_1", [0, 0, 2, 3, 4, 5]),
    ],
)
def test_patients_are_inferred_from_names(names, expected):
    patients = infer_patients(names.split("|"))
    assert [patients.index(patient) for patient in patients] == expected


def test_patients_are_inferred_from_directories_in_a_manifest(write_volumes, read_csv):
    images = "patient1/a.nii patient1/b.nii patient2/a.nii"
    write_volumes(images)
    assert list_folds(read_csv("image", *images.split()), 2) == ["patient1_a b", "patient2_a"]


def test_stated_split_is_honoured_and_test_cases_are_not_read(tmp_path, write_volumes, read_csv):
    write_volumes("a.nii b.nii c.nii d.nii")
    (tmp_path / "e.nii").write_text("not a scan")
    dataset = read_csv("image,split", "a.nii,val", "b.nii,train", "c.nii,train", "d.nii,val", "e.nii,test")
    analysis = DatasetAnalysis.from_dataset(dataset, Split(), 0)
    assert [case.name for case in analysis.training] == ["b", "c"]
    assert [case.name for case in analysis.validation] == ["a", "d"]
    assert list(analysis.digests) == ["a", "b", "c", "d"]
    with pytest.raises(FreqsegError, match=r"split\.folds cannot apply"):
        DatasetAnalysis.from_dataset(dataset, Split(folds=2), 0)
    with pytest.raises(FreqsegError, match="no training case"):
        DatasetAnalysis.from_dataset(read_csv("image,split", "e.nii,test"), Split(), 0)


@pytest.mark.parametrize(
    ("first", "second", "split"),
    [("p1_left.nii", "p1_right.nii", "test"), ("copy.nii", "twin.nii", "val"), ("exam", "followup", "test")],
)
def test_one_patient_in_two_stated_splits_raises(write_volumes, write_series, read_csv, first, second, split):
    write_volumes("p1_left.nii p1_right.nii p2_left.nii")
    write_volumes("copy.nii twin.nii", MASK * 9)
    write_series("exam", PatientID="48151")
    write_series("followup", PatientID="48151")
    dataset = read_csv("image,split", f"{first},train", f"{second},{split}", "p2_left.nii,train")
    with pytest.raises(FreqsegError, match=rf"\(train\) and \w+ \({split}\)"):
        DatasetAnalysis.from_dataset(dataset, Split(), 0)


@pytest.mark.parametrize(
    ("patient_ids", "expected"),
    [("X Y X Z", ["a c", "b", "d"]), ("X X X", ["a", "b", "c"]), ("X X X X X Y Y", [*"abcde", "f g"])],
    ids=["patients", "constant", "mostly-constant"],
)
def test_dicom_patients_are_grouped_unless_anonymised(
    tmp_path, write_volumes, write_series, patient_ids, expected
):
    for name, patient_id in zip("abcdefg", patient_ids.split(), strict=False):
        write_series(f"images/{name}", PatientID=f"Hosp{patient_id}")
        write_volumes(f"labels/{name}.nii", MASK)
    assert list_folds(find_dataset(tmp_path), len(expected)) == expected


def test_patient_column_overrides_shared_dicom_id(write_series, read_csv):
    for name, patient_id in zip("abc", ("48151", "48151", "62342"), strict=True):
        write_series(name, PatientID=patient_id)
    assert list_folds(read_csv("image,patient", "a,1", "b,2", "c,3"), 3) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("filler", "patients"), [(0 * MASK, "ab"), (9 * MASK, "abc")], ids=["constant", "common"]
)
def test_blank_slices_do_not_join_patients(tmp_path, write_volumes, filler, patients):
    for patient in patients:
        write_volumes(f"images/{patient}_slice0.nii", filler)
        write_volumes(f"labels/{patient}_slice0.nii", 0 * MASK)
        write_volumes(f"images/{patient}_slice1.nii")
        write_volumes(f"labels/{patient}_slice1.nii", MASK)
    assert list_folds(find_dataset(tmp_path), len(patients)) == [f"{p}_slice0 {p}_slice1" for p in patients]


def test_duplicates_across_sites_share_a_group(tmp_path, write_volumes):
    write_volumes("x/a.nii y/a.nii")
    write_volumes("x/b.nii y/c.nii", MASK * 9)
    write_volumes("x/a_seg.nii x/b_seg.nii y/a_seg.nii y/c_seg.nii", MASK)
    dataset = pool_datasets([find_dataset(tmp_path / site) for site in "xy"])
    assert list_folds(dataset, 3) == ["x/a", "x/b y/c", "y/a"]
