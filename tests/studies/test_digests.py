from functools import partial

import pytest
import torch
from torch import nn

from freqseg.studies.digests import (
    PACKAGE_DIRECTORY,
    RESULT_MODULES,
    hash_import_path,
    hash_object,
    hash_package,
)

MODULE = '''"""Models."""
import math
from helpers import get_width

SCALE = 2


def compute_size():
    return get_width() * SCALE  # A comment.


def build(classes=0):
    """Build it."""
    return f"{compute_size():03}", math.pi, classes


def build_other():
    return 1
'''


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize(
    ("name", "old", "new", "is_equal"),
    [
        ("losses/new.py", "A comment", "Another comment", True),
        ("losses/new.py", "Build it", "Create it", True),
        ("losses/new.py", "SCALE = 2", "SCALE = (\n2\n)", True),
        ("losses/new.py", "classes=0", "classes=False", False),
        ("new_package/new.py", "SCALE = 2", "SCALE = 3", False),
        ("studies/noise.py", "SCALE = 2", "SCALE = 3", False),
        ("studies/tables.py", "SCALE = 2", "SCALE = 3", True),
        ("reports/page.py", "SCALE = 2", "SCALE = 3", True),
    ],
)
def test_package_digest_changes_only_with_code_that_affects_results(tmp_path, name, old, new, is_equal):
    before = hash_package(write_files(tmp_path / "before", {name: MODULE}))
    after = hash_package(write_files(tmp_path / "after", {name: MODULE.replace(old, new)}))
    assert (before == after) == is_equal


def test_digest_is_the_same_on_every_python_version(tmp_path):
    assert hash_package(write_files(tmp_path, {"module.py": MODULE})) == "52faffb2322cdad8"


def test_result_modules_exist():
    assert all((PACKAGE_DIRECTORY / name).is_file() for name in RESULT_MODULES)


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("return 1", "return 5", True),
        ("Build it", "Create it", True),
        ("SCALE = 2", "SCALE = 3", False),
        ("* SCALE", "+ SCALE", False),
        ("return 8", "return 9", False),
    ],
)
def test_import_path_digest_covers_reachable_code_without_running_it(tmp_path, old, new, is_equal):
    files = {"models.py": MODULE + "raise SystemExit", "helpers.py": "def get_width():\n    return 8"}
    before = hash_import_path("models", "build", write_files(tmp_path, files))
    write_files(tmp_path, {name: text.replace(old, new) for name, text in files.items()})
    assert (hash_import_path("models", "build", tmp_path) == before) == is_equal


def test_object_digest_covers_code_globals_closures_and_state():
    def define_network(width=4, operator="+", docstring="A network."):
        namespace = {"nn": nn, "WIDTH": width, "__name__": "notebook"}
        method = f"def forward(self, x): return super().forward(x) {operator} WIDTH"
        exec(f"class Network(nn.Module):\n '{docstring}'\n {method}", namespace)
        return namespace["Network"]

    def create_objects():
        torch.manual_seed(0)
        return [
            *(define_network(), define_network(width=5), define_network(operator="*")),
            *((lambda factor: lambda x: x * factor)(value) for value in (1, 2)),
            *(partial(nn.Conv2d, kernel_size=size) for size in (1, 3)),
            *(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1), nn.Dropout(0.1), nn.Dropout(0.2)),
            *(torch.no_grad()(lambda: 1), torch.no_grad()(lambda: 2)),
        ]

    digests = [hash_object(value) for value in create_objects()]
    assert len(set(digests)) == len(digests)
    assert [hash_object(value) for value in create_objects()] == digests
    assert hash_object(define_network(docstring="Reworded.")) == digests[0]
