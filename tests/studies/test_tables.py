"""These tests write scores instead of training, so that each value can be checked by hand."""

import csv

import numpy as np
import pytest
from scipy import stats

from freqseg.metrics import ClassScores, Evaluation

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")

TWO_TASKS = "[tasks.first]\ntrain = 'A'\ntest = 'B'\n[tasks.second]\ntrain = 'B'\ntest = 'C'"


@pytest.fixture
def comparison_factory(study_factory):
    def create_comparison(extra="", name="other", seeds="[0, 1]", **sections):
        body = f"[variants]\nplain = {{}}\n'{name}'.steps = 2"
        header = f"steps = 1\nseeds = {seeds}\nbaseline = 'plain'"
        return study_factory(body, extra=extra, header=header, **sections)

    return create_comparison


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def replace_site_scores(job, class_scores):
    """`class_scores` has, for each case of site B, a mapping from class to `ClassScores`."""
    cases = dict(zip(job.tests["B"].summaries, class_scores, strict=True))
    Evaluation(cases).save(job.get_scores_file(job.tests["B"]))


@pytest.mark.parametrize("metric", ["dice", "assd"])
def test_selection_ignores_test_sites(comparison_factory, score_writer, metric):
    study = comparison_factory(f"metrics = '{metric}'", seeds="[0]")
    score_writer(study.plan.jobs[0], 0.6, (0.9, 0.9))
    score_writer(study.plan.jobs[1], 0.7, (0.1, 0.1))
    assert [row.selected for row in study.tabulate().tables[0].rows] == [False, True]


def test_row_with_missing_seed_is_excluded_from_selection(study_factory, score_writer):
    variants = "[variants]\nplain = {}\nsecond.steps = 2\nunstable.steps = 3"
    study = study_factory(variants, header="steps = 1\nseeds = [0, 1]")
    for job, dice in zip(study.plan.jobs, [0.6, 0.5, 0.9, 0.6, 0.8], strict=False):
        score_writer(job, dice)
    assert [row.selected for row in study.tabulate().tables[0].rows] == [False, True, False]


def test_differences_pair_the_seeds_that_both_rows_have(comparison_factory, score_writer, tmp_path):
    study = comparison_factory()
    for job, site_dice in zip(study.plan.jobs, [(0.5, 0.7), (0.6, 0.9), (0.1, 0.3)], strict=False):
        score_writer(job, 0.8, site_dice)
    results = study.tabulate()
    [table] = results.tables
    plain, other = (row.cells["dice"] for row in table.rows)
    assert (results.finished, results.runs, table.comparisons, len(results.notes)) == (3, 4, 4, 2)
    assert plain["B"].by_seed == pytest.approx({0: 0.515, 1: 0.115})
    assert list(plain["B"].by_patient.values()) == pytest.approx([0.3, 0.31, 0.32, 0.33])
    assert (plain["B"].sd_seeds, plain["B"].sd_patients) == pytest.approx((0.28284, 0.01291), abs=1e-5)
    assert plain["mean of sites"].mean == pytest.approx(0.415)
    assert other["mean of sites"].difference.interval == pytest.approx((0.15, 0.15))
    text = (tmp_path / "out" / "tables.md").read_text(encoding="utf-8")
    assert "| 2 | 81.5 ± 1.3 | 31.5 ± 1.3 | 51.5 ± 1.3 |" in text
    assert r"+10.0 (+10.0, +10.0), p \< 0.001 \*" in text


def test_intervals_are_corrected(comparison_factory, score_writer):
    study = comparison_factory()
    for job, dice in zip(study.plan.jobs, (0.5, 0.51, 0.5, 0.53), strict=True):
        score_writer(job, 0.8, (dice, dice))
    difference = study.tabulate().tables[0].rows[1].cells["dice"]["B"].difference
    # A standard error of 0.01 from two seeds, and Student's quantiles at 0.05 and at 0.05 / 4.
    assert difference.uncorrected[1] == pytest.approx(0.02 + 0.1271, rel=0.01)
    assert difference.interval[1] == pytest.approx(0.02 + 0.5092, rel=0.01)


def test_class_tables_and_case_file_match_scipy(comparison_factory, score_writer, tmp_path):
    study = comparison_factory(seeds="[0]")
    dice = np.random.default_rng(0).normal(
        [[[0.8, 0.4]], [[0.8, 0.6]]], 0.01, (2, 4, 2)
    )  # (row, case, class)
    for job, cases in zip(study.plan.jobs, dice.tolist(), strict=True):
        score_writer(job)
        replace_site_scores(
            job, [{i: ClassScores(dice=d, reference_voxels=1) for i, d in enumerate(c, 1)} for c in cases]
        )
    [table] = study.tabulate().tables
    cell = table.rows[1].classes["2"]["dice"]["B"]
    expected = stats.ttest_rel(dice[1, :, 1], dice[0, :, 1])
    assert table.class_comparisons == 8 and cell.mean == pytest.approx(dice[1, :, 1].mean())
    assert cell.difference.p_value == pytest.approx(8 * expected.pvalue)
    assert cell.difference.interval == pytest.approx(tuple(expected.confidence_interval(1 - 0.05 / 8)))
    class_row = read_csv(tmp_path / "out" / "classes.csv")[-1]
    assert (class_row["class"], float(class_row["p_value"])) == ("2", cell.difference.p_value)
    case_rows = [row for row in read_csv(tmp_path / "out" / "cases.csv") if row["column"] == "B"]
    assert [float(row["dice"]) for row in case_rows] == dice.ravel().tolist()
    assert [case_rows[-1][key] for key in ("variant", "seed", "case", "class")] == [
        "other",
        "0",
        "noisy_003",
        "2",
    ]


@pytest.mark.parametrize("sign", [1, -1])
def test_false_positives_count_in_paired_difference(comparison_factory, score_writer, sign):
    study = comparison_factory("metrics = ['dice', 'assd']", seeds="[0]")
    overlap = ClassScores(dice=0.8, assd=1.0, predicted_voxels=5, reference_voxels=5)
    false_positive = ClassScores(dice=0.0, assd=40.0, predicted_voxels=5)
    for job, absent in zip(study.plan.jobs, [ClassScores(), false_positive][::sign], strict=True):
        score_writer(job)
        replace_site_scores(job, [{1: overlap}, {1: absent}, {1: overlap, 2: absent}, {1: ClassScores()}])
    results = study.tabulate()
    cells = results.tables[0].rows[1].cells
    # The three cases with a score differ by 0, by a whole false positive, and by half of one.
    assert cells["dice"]["B"].difference.mean == pytest.approx(-0.5 * sign)
    assert cells["assd"]["B"].difference.mean == pytest.approx(20 * sign)
    assert any("counts as perfect" in note for note in results.notes)


def test_mm_and_pixels_are_never_averaged(comparison_factory, score_writer, tmp_path):
    study = comparison_factory("metrics = ['dice', 'assd']", seeds="[0]")
    for job in study.plan.jobs:
        score_writer(job, site_units=["mm", "pixels"])
    [table] = study.tabulate().tables
    assert [column.units for column in table.columns] == ["mm", "mm", "pixels", None]
    assert ["mean of sites" in cells for cells in table.rows[0].cells.values()] == [True, False]
    assert "| B (mm) | C (pixels) |" in (tmp_path / "out" / "tables.md").read_text(encoding="utf-8")


def test_seed_counts_only_with_all_its_folds(comparison_factory, score_writer):
    study = comparison_factory(seeds="[0]", task="[tasks.t]\ntrain = 'A'\ntest = 'B'\nfolds = 2")
    for job, dice in zip(study.plan.jobs, (0.2, 0.4, 0.9), strict=False):
        score_writer(job, 0.8, [dice])
    plain, other = (row.cells["dice"] for row in study.tabulate().tables[0].rows)
    assert plain["B"].mean == pytest.approx(0.315) and not other


def test_tables_keep_finished_runs_whatever_the_options(study_factory, score_writer, data, tmp_path):
    body = "[variants.plain]\n[scales.small]\n[scales.full]\nsteps = 9"
    for task in ("second", "first"):
        study = study_factory(body, task=TWO_TASKS, tasks=[task], scale="full")
        score_writer(study.plan.jobs[0])
        expected = study.run()
    assert [table.name for table in expected.tables] == ["first", "second"] and expected.finished == 2
    for options in (
        {},
        {"scale": "full", "tasks": ["second"]},
        {"scale": "full", "devices": ["cuda"]},
        {"scale": "full", "paths": {"C": data / "shaded"}},
        {"scale": "full", "data": tmp_path / "absent"},
    ):
        actual = study_factory(body, task=TWO_TASKS, tables_only=True, **options).tabulate()
        assert (actual.tables, actual.scale, actual.stale) == (expected.tables, "full", [])
    assert not (tmp_path / "out" / "previous").exists()


def test_names_are_escaped(comparison_factory, score_writer, tmp_path):
    study = comparison_factory(name=r"=a|<b>_\input{c}&%", seeds="[0]")
    for job in study.plan.jobs:
        score_writer(job)
    html = study.tabulate()._repr_html_()
    markdown, latex = (
        (tmp_path / "out" / name).read_text(encoding="utf-8") for name in ("tables.md", "tables.tex")
    )
    assert r"<td>=a|&lt;b&gt;_\input{c}&amp;%</td><td>1</td><td>81.5 ± 1.3</td>" in html
    assert r"| =a\|\<b\>\_\\input{c}\&% |" in markdown
    assert r"=a\textbar{}\textless{}b\textgreater{}\_\textbackslash{}input\{c\}\&\% &" in latex
    for name in ("tables.csv", "cases.csv"):
        assert read_csv(tmp_path / "out" / name)[-1]["variant"] == r"'=a|<b>_\input{c}&%"
