import shutil

import pytest

from freqseg import open_study
from freqseg.data.synthetic import write_sites
from freqseg.metrics import ClassScores, Evaluation

HEADER = """
steps = 1
seeds = [0]
settings = { data.batch = 2, data.dims = 2, network.width = 0.25, predict.mirror = false }
"""
SITES = """
[sites]
A.path = "source"
B.path = "noisy"
C.path = "blurred"
"""
TASK = '[tasks.t]\ntrain = "A"\ntest = ["B", "C"]\n'


@pytest.fixture(scope="session")
def generated_sites(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sites")
    write_sites(directory, 4, seed=0, shape=(16, 16, 8))
    return directory


@pytest.fixture
def data(generated_sites, tmp_path):
    return shutil.copytree(generated_sites, tmp_path / "data")


@pytest.fixture
def study_factory(data, tmp_path):
    """Opens a study in one directory. Keywords replace sections of its file, or go to `open_study`."""

    def create_study(
        body="[variants.plain]", *, extra="", header=HEADER, sites=SITES, task=TASK, paths=None, **options
    ):
        file = tmp_path / "study.toml"
        file.write_text("\n".join([extra, header, sites, task, body]), encoding="utf-8")
        return open_study(
            file, tmp_path / "out", **{"data": data, "sites": paths, "devices": ["cpu"], **options}
        )

    return create_study


@pytest.fixture
def score_writer():
    """Writes scores instead of training. The cases of a site score its Dice plus 0, 0.01, 0.02 and 0.03."""

    def write_scores(job, validation_dice=0.8, site_dice=None, site_units=None):
        site_dice, site_units = site_dice or [0.5] * len(job.tests), site_units or ["mm"] * len(job.tests)
        job.run_directory.mkdir(parents=True, exist_ok=True)
        columns = (job.source, *job.tests.values()), (validation_dice, *site_dice), ("mm", *site_units)
        for cohort, dice, units in zip(*columns, strict=True):
            cases = {
                name: {1: ClassScores(dice=dice + index / 100, assd=1 / dice, reference_voxels=1)}
                for index, name in enumerate(cohort.summaries)
            }
            Evaluation(cases, units).save(job.get_scores_file(cohort))

    return write_scores
