import json
import shutil
import tomllib
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from freqseg import FreqsegError
from freqseg.data.cases import load_case
from freqseg.errors import FreqsegWarning
from freqseg.studies.design import design_tables
from freqseg.studies.schema import parse_study

STUDY_DIRECTORY = Path(__file__).parents[2] / "studies"
TWO_SITE_TASK = "[tasks.t]\ntrain = 'A'\ntest = 'B'"


def transform_labels(directory, transform):
    for path in directory.iterdir():
        volume = nib.load(path)
        nib.save(nib.Nifti1Image(transform(np.asarray(volume.dataobj)).astype(np.uint8), volume.affine), path)


def get_keys(study):
    return [job.key for job in study.plan.jobs]


def write_manifest(path, site, columns, rows):
    lines = [
        f"{site}/images/{site}_00{i}.nii.gz,{site}/labels/{site}_00{i}.nii.gz,{row}"
        for i, row in rows.items()
    ]
    path.write_text("\n".join([f"image,label,{columns}", *lines]))


def write_nnunet_site(directory, seed, channels, labels):
    """The channel named T2 is positive and ADC negative. Each class is a stripe at a fixed position."""
    rng = np.random.default_rng(seed)
    mask = np.zeros((12, 12, 4), np.uint8)
    for start, name in ((1, "liver"), (4, "kidney"), (8, "ignore")):
        mask[start : start + 2, 2:9] = labels.get(name, 0)
    for name in ("imagesTr", "labelsTr"):
        (directory / name).mkdir(parents=True)
    for case in range(2):
        nib.save(nib.Nifti1Image(mask, np.eye(4)), directory / f"labelsTr/case{case}.nii")
        for index, channel in enumerate(channels):
            array = rng.uniform(1, 2, mask.shape).astype(np.float32) * (1 if channel == "T2" else -1)
            nib.save(nib.Nifti1Image(array, np.eye(4)), directory / f"imagesTr/case{case}_{index:04}.nii")
    content = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, **labels}}
    (directory / "dataset.json").write_text(json.dumps(content))


@pytest.mark.parametrize("path", sorted(STUDY_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_studies_are_valid_at_each_scale(path):
    content = tomllib.loads(path.read_text(encoding="utf-8")) | {"title": path.stem}
    for scale in content.get("scales", [None]):
        for design in design_tables(parse_study(content, scale, {}), path.parent):
            assert len(design.arms) == 1 or any(arm.row.baseline for arm in design.arms)


def test_groups_sweeps_and_scales_expand_in_seed_order(study_factory):
    body = """
    [groups]
    one = {}
    two = { settings.loss.dice = 2.0, baseline = "swept loss.fourier=1" }
    [variants]
    plain = {}
    swept = { groups = "two", sweep.loss.fourier = [1, 2] }
    [scales.quick]
    [scales.long]
    minutes = 5
    seeds = [7, 3]
    settings."data.batch" = 4
    """
    plan = study_factory(body, extra='baseline = "plain"', scale="long").plan
    assert [row.definition.baseline for row in plan.tables[0].rows] == [None, "two: swept loss.fourier=1"] * 2
    assert [job.seed for job in plan.jobs] == [7] * 4 + [3] * 4
    expected = {"train.minutes": 5, "data.batch": 4, "loss.dice": 2, "loss.fourier": 2, "network.width": 0.25}
    assert expected.items() <= plan.jobs[-1].settings.items()
    assert "train.steps" not in plan.jobs[-1].settings


def test_only_settings_that_no_row_uses_are_reported(study_factory):
    body = "[variants]\nplain = {}\nlow.settings.loss.fourier = 1.0\nunused.settings.lrfs.every = 2"
    with warnings.catch_warnings(record=True, action="always", category=FreqsegWarning) as caught:
        study_factory(body, task=TWO_SITE_TASK + "\nsettings.fourier.divisor = 4")
    assert [str(warning.message) for warning in caught if "no effect" in str(warning.message)] == [
        "unused: lrfs.every has no effect on training, because loss.lrfs is 0."
    ]


@pytest.mark.parametrize(
    ("design", "table_count", "case_count"), [("single-source", 3, 4), ("leave-one-site-out", 1, 8)]
)
def test_designs_exclude_test_sites_from_training(study_factory, design, table_count, case_count):
    plan = study_factory(task=f'[tasks.t]\ndesign = "{design}"\nsites = ["A", "B", "C"]\nfolds = 2').plan
    assert (len(plan.tables), len(plan.jobs)) == (table_count, 6)
    for job in plan.jobs:
        training = {case.label for case in job.training.dataset.cases}
        test = {case.label for cohort in job.tests.values() for case in cohort.dataset.cases}
        assert (len(training), len(test)) == (case_count, 12 - case_count) and not training & test


def test_run_key_depends_on_settings_and_data_but_not_on_names_or_paths(study_factory, data, tmp_path):
    [key] = get_keys(study_factory())
    moved = shutil.copytree(data / "source", tmp_path / "moved")
    assert get_keys(study_factory("[variants.renamed]\n[variants.duplicate]", paths={"A": moved})) == [key]
    changes = ["steps = 2", "settings.loss.dice = 0.5", 'noise = { kind = "over", mm = 6 }']
    keys = [get_keys(study_factory(f"[variants.plain]\n{change}"))[0] for change in changes]
    for weight in (1, 2):
        (tmp_path / "custom.toml").write_text(f"loss.fourier = {weight}")
        keys += get_keys(study_factory('[variants.plain]\nrecipe = "custom.toml"'))
    transform_labels(data / "source" / "labels", lambda label: np.roll(label, 1, 0))
    keys += get_keys(study_factory())
    assert len({key, *keys}) == 7


def test_first_last_and_label_directories_select_cases(study_factory, data):
    shutil.copytree(data / "source" / "labels", data / "source" / "second")
    sites = (
        '[sites]\nA = { path = "source", first = 3 }\nB = { path = "source", last = 1, labels = "second" }'
    )
    body = '[variants.mixed]\nlabels = ["labels", "second"]'
    [job] = study_factory(body, sites=sites, task=TWO_SITE_TASK).plan.jobs
    directories = [[case.label.parent.name for case in c.dataset.cases] for c in (job.training, job.source)]
    assert directories == [["labels", "second", "labels"], ["labels"] * 3]
    assert [case.label for case in job.tests["B"].dataset.cases] == [data / "source/second/source_003.nii.gz"]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("Patient_0{0}/Patient_0{0}.nii.gz", "Patient_0{0}/GT.nii.gz"),
        ("Case0{0}.nii.gz", "Case0{0}_Segmentation.nii.gz"),
    ],
)
def test_published_layouts_need_only_a_path(study_factory, data, image, label):
    for index in range(4):
        for kind, name in (("images", image), ("labels", label)):
            target = data / "published" / name.format(index)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(data / "shaded" / kind / f"shaded_00{index}.nii.gz", target)
    sites = "[sites]\nA.path = 'source'\nB = { path = 'absent', last = 3, merge = { 2 = 1 } }"
    [job] = study_factory(sites=sites, task=TWO_SITE_TASK, paths={"B": data / "published"}).plan.jobs
    assert (len(job.tests["B"].dataset.cases), job.tests["B"].labels.values) == (3, (0, 1))


def test_sites_are_matched_by_channel_class_and_ignore_name(study_factory, data):
    write_nnunet_site(data / "a", 0, ["T2", "ADC"], {"liver": 1, "kidney": 2})
    write_nnunet_site(data / "b", 1, ["ADC", "T2"], {"kidney": 1, "liver": 2, "ignore": 3})
    write_nnunet_site(data / "c", 2, ["ADC", "T2"], {"kidney": 1, "liver": 2, "ignore": 3})
    sites = "[sites]\nA.path = 'a'\nB.path = 'b'\nC.path = 'c'"
    [job] = study_factory(sites=sites, task="[tasks.t]\ntrain = ['A', 'B']\ntest = 'C'").plan.jobs
    for cohort in (job.training, job.tests["C"]):
        image, label = load_case(cohort.dataset.cases[-1])
        assert (image.array[..., 0] > 0).all() and (image.array[..., 1] < 0).all()
        assert label[[1, 4, 8], 4, 0].tolist() == [1, 2, cohort.labels.ignore]
        assert cohort.labels.names[1:] == ("liver", "kidney")


def test_map_renames_and_drops_classes_at_every_site(study_factory, data):
    write_nnunet_site(data / "a", 0, ["T2", "ADC"], {"liver": 1, "kidney": 2})
    write_nnunet_site(data / "b", 1, ["T2", "ADC"], {"kidney": 1, "liver": 2, "couch": 3})
    sites, extra = "[sites]\nA.path = 'a'\nB.path = 'b'", "map = { liver = 'organ', '*' = 'background' }"
    [job] = study_factory(sites=sites, task=TWO_SITE_TASK, extra=extra).plan.jobs
    for cohort in (job.training, job.tests["B"]):
        assert cohort.labels.names == ("background", "organ") and not cohort.dataset.notes
        assert load_case(cohort.dataset.cases[0])[1][[1, 4], 4, 0].tolist() == [cohort.labels.values[1], 0]
        assert not any(case.unlabelled_values for case in cohort.dataset.cases)


def test_patient_in_training_and_test_manifests_is_rejected(study_factory, data):
    write_manifest(data / "a.csv", "source", "patient", {0: "P1", 1: "P2", 2: "P3"})
    write_manifest(data / "b.csv", "noisy", "patient", {0: "P7", 1: "P2"})
    with pytest.raises(FreqsegError, match=r"'B' shares patients .*\(noisy_001\)"):
        study_factory(sites="[sites]\nA.path = 'a.csv'\nB.path = 'b.csv'", task=TWO_SITE_TASK)


def test_split_column_selects_training_and_test_rows(study_factory, data):
    for name, site in (("a", "source"), ("b", "noisy")):
        write_manifest(
            data / f"{name}.csv", site, "split", dict(enumerate(["train", "train", "val", "test"]))
        )
    sites = (
        "[sites]\nA.path = 'a.csv'\nB.path = 'a.csv'\nC.path = 'b.csv'\nD = { path = 'b.csv', split = 'val' }"
    )
    [job] = study_factory(sites=sites, task="[tasks.t]\ntrain = 'A'\ntest = ['B', 'C', 'D']").plan.jobs
    assert [case.split for case in job.training.dataset.cases] == ["train", "train", "val"]
    assert {site: [name[-1] for name in cohort.summaries] for site, cohort in job.tests.items()} == {
        "B": ["3"],
        "C": ["0", "1", "2", "3"],
        "D": ["2"],
    }


def test_unknown_class_or_copied_image_in_test_site_is_rejected(study_factory, data):
    transform_labels(data / "blurred" / "labels", lambda label: label * 2)
    with pytest.raises(FreqsegError, match="'C' has the classes 4, but its training data only 1, 2"):
        study_factory()
    for kind in ("images", "labels"):
        shutil.copy(data / "source" / kind / "source_000.nii.gz", data / "noisy" / kind / "copy.nii.gz")
    with pytest.raises(FreqsegError, match=r"'B' shares patients or images .*copy"):
        study_factory()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"extra": "basline = 'plain'"}, "unknown key 'basline'. Did you mean 'baseline'"),
        ({"body": "[variants.a]\nswep = {}"}, "unknown key 'variants.a.swep'. Did you mean 'sweep'"),
        ({"body": "[variants.a]\nsettings.loss.dise = 1"}, "a: Unknown recipe key .*'loss.dice'"),
        ({"body": "[variants.a]\nsettings.train.seed = 1"}, "Give seeds instead"),
        ({"body": "[variants.a]\nnoise = { kind = 'jiter', mm = 1 }"}, "noise: kind = 'jiter': .*'jitter'"),
        ({"body": "[variants.a]\nnoise = { kind = 'over', nm = 1 }"}, "'nm'. Did you mean 'mm'"),
        ({"body": "[variants.a]\nnetwork = 'unet'"}, "expected an import path"),
        ({"body": "[variants.a]\nnetwork = 'absent_module:f'"}, "a: Cannot import absent_module:f"),
        ({"body": "[variants.a]\nlosses.x = { path = 'm:f', wieght = 1 }"}, "Did you mean 'weight'"),
        ({"body": "[variants.a]\nsweep.losses.x.weight = [1]"}, "that part is not defined"),
        ({"extra": "baseline = 'plan'"}, "baseline 'plan'. Did you mean 'plain'"),
        ({"extra": "metrics = ['dise']"}, "no metric 'dise'. Did you mean 'dice'"),
        ({"header": ""}, "no budget"),
        ({"scale": "ful", "body": "[variants.a]\n[scales.full]"}, "no scale 'ful'. Did you mean 'full'"),
        ({"task": "[tasks.t]\ntrain = 'A'\ntest = 'A'"}, "must not train on its test sites"),
        ({"task": "[tasks.t]\ntest = 'A'"}, "either train and test, or a design"),
        ({"paths": {"B": "nowhere"}}, "'B' is not at nowhere. Give --data DIR, or --site B=PATH"),
    ],
)
def test_invalid_study_is_rejected_with_remedy(study_factory, sections, message):
    with pytest.raises(FreqsegError, match=rf"(?s)study\.toml.*{message}"):
        study_factory(**sections)
