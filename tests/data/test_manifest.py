import csv

import numpy as np
import pytest

from freqseg import FreqsegError
from freqseg.data.layouts import find_dataset
from freqseg.io.manifest import normalize_identifier


@pytest.fixture
def read_csv(create_empty_files):
    root = create_empty_files("a.nii b.nii c.nii m.nii n.nii masks/liver.nii masks/spleen.nii")

    def read(*lines):
        (root / "cases.csv").write_text("\n".join(lines))
        return find_dataset(root / "cases.csv")

    return read


@pytest.mark.parametrize("seed", range(40))
def test_manifest_is_read_alike_however_it_was_saved(create_empty_files, seed):
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    names = ["a", "b, ü", "c;d"]
    root = create_empty_files([f"{directory}/{name}.nii" for name in names for directory in "il"])
    separator = choose("/", "\\")
    columns = [
        [choose("image", "Image Path", "SCAN"), *(f"i{separator}{name}.nii" for name in names)],
        [choose("label", "mask_file", "Ground truth"), *(f"l{separator}{name}.nii" for name in names)],
        [
            choose("patient", "PatientID", "MRN", "PID", "patient_name"),
            "7",
            choose("007", "7.0", " 7 "),
            "70",
        ],
        [choose("site", "Centre"), "St Mary", choose("ST MARY", "st  mary"), "UCL"],
        [choose("split", "Set", "phase"), "train", choose("Train", "TRAINING "), choose("val", "Validation")],
    ]
    header, *rows = zip(*(columns[index] for index in rng.permutation(len(columns))), strict=True)
    padding = [[""] * len(header)] * int(rng.integers(2))
    with (root / "cases.csv").open("w", encoding=choose("utf-8", "utf-8-sig"), newline="") as file:
        quoting, line_ending = choose(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), choose("\n", "\r\n", "\r")
        writer = csv.writer(file, delimiter=choose(*",;\t"), quoting=quoting, lineterminator=line_ending)
        writer.writerows([*choose([], [["Study of 2024"]]), *padding, header, rows[0], *padding, *rows[1:]])
    dataset = find_dataset(root / "cases.csv")
    assert not dataset.problems and not dataset.notes
    assert [(case.scan.paths, case.label) for case in dataset.cases] == [
        ((root / f"i/{name}.nii",), root / f"l/{name}.nii") for name in names
    ]
    assert [(case.patient, case.site, case.split) for case in dataset.cases] == [
        ("7", "St Mary", "train"),
        ("7", "St Mary", "train"),
        ("70", "UCL", "val"),
    ]


def test_identifiers_are_equal_only_if_they_differ_in_spelling():
    spellings = [
        ["7", "007", "7.0", "7,00", "'007", '="007"'],
        ["P-07", "p7", "P 007", "p_7"],
        ["1234567", "1,234,567", "1 234 567"],
        ["Müller, Jo", "MÜLLER  jo", "Mu\u0308ller^Jo"],
        *(["1-11"], ["11-1"], ["111"], ["70"], ["7.5"], ["q7"]),
    ]
    keys = [set(map(normalize_identifier, group)) for group in spellings]
    assert all(len(group) == 1 for group in keys)
    assert len(set.union(*keys)) == len(spellings)


def test_unused_columns_are_named_and_ids_take_precedence_over_names(read_csv):
    dataset = read_csv("image,label,mask,patient_name,patient_id,age", "a.nii,benign,m.nii,Jo,12,50")
    assert [(case.label.name, case.patient) for case in dataset.cases] == [("m.nii", "12")]
    assert "not used: label, patient_name, age." in dataset.notes[0]


def test_numbered_image_columns_are_channels_in_numeric_order(read_csv):
    (case,) = read_csv("image_10,image_2,label", "a.nii,b.nii,m.nii").cases
    assert [path.name for path in case.scan.paths] == ["b.nii", "a.nii"]


def test_label_cell_may_be_a_directory_of_structures(read_csv):
    assert read_csv("image,label", "a.nii,masks").cases[0].structure_names == ("liver", "spleen")


def test_slide_column_groups_cases_within_its_dataset(read_csv):
    first, second, third = read_csv(
        "image,label,slide", "a.nii,m.nii,1", "b.nii,m.nii,1", "c.nii,m.nii,2"
    ).cases
    assert first.patient_key == second.patient_key != third.patient_key
    assert first.patient_scope


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("image,label,label_2", "a.nii,m.nii,n.nii", "several label columns: label, label_2"),
        ("image,mask,mask_rater_b", "a.nii,m.nii,n.nii", "several label columns"),
        ("image,scan,label", "a.nii,b.nii,m.nii", "several image columns"),
        ("image,label,split", "a.nii,m.nii,3", "line 2: the split must be train, val or test, got '3'"),
        ("image,label,mrn", "a.nii,m.nii,1.23457E+11", "line 2: .* scientific notation"),
        ("image,label", "a.nii,m.nii,x", "line 2, has more cells"),
        ("source,label", "a.nii,m.nii", "no column named image"),
        ("image,age", "a.nii,50", "no column named label"),
    ],
)
def test_ambiguous_manifest_raises(read_csv, header, row, message):
    with pytest.raises(FreqsegError, match=message):
        read_csv(header, row)


@pytest.mark.parametrize("cell", ["", "NA", "#N/A"])
def test_optional_column_may_be_empty_but_not_partly_filled(read_csv, cell):
    dataset = read_csv("image,label,patient,site", "a.nii,m.nii,p1,", f"b.nii,m.nii,{cell},")
    assert [(case.name, case.site) for case in dataset.cases] == [("a", None)]
    assert "line 3: no patient" in dataset.problems[0]


def test_test_rows_need_no_files_but_no_patient_of_another_split(read_csv):
    lines = ["image,label,patient,split", "a.nii,m.nii,Doe,train", "absent.nii,,Roe,test"]
    assert not read_csv(*lines).problems
    (problem,) = read_csv(*lines, "b.nii,,DOE,test").problems
    assert "one patient is in train (line 2) and test (line 4)" in problem and "doe" not in problem.casefold()


@pytest.mark.parametrize("heading", ["case", "Study ID", "volunteer", "pat_name"])
def test_rows_with_one_identifier_share_a_patient(read_csv, heading):
    first, second, third = read_csv(
        f"file,mask,{heading}", "a.nii,m.nii,x", "b.nii,m.nii,x", "c.nii,n.nii,y"
    ).cases
    assert first.patient == second.patient != third.patient


def test_yes_or_no_column_selects_test_rows(read_csv):
    dataset = read_csv("image,label,is_test", "a.nii,m.nii,0", "b.nii,m.nii,", "c.nii,n.nii,TRUE")
    assert [case.split for case in dataset.cases] == ["train", "train", "test"]


def test_hospital_number_is_rejected_as_ambiguous(read_csv):
    with pytest.raises(FreqsegError, match="patients or hospitals"):
        read_csv("image,label,Hospital number", "a.nii,m.nii,71", "b.nii,n.nii,72")
