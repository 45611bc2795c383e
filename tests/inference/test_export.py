import runpy
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

import freqseg
from freqseg import hardware
from freqseg.data.labels import LabelSpec
from freqseg.errors import FreqsegError
from freqseg.inference.card import Decoding
from freqseg.inference.model import Model
from freqseg.networks.spec import NetworkSpec

SCRIPT = Path(__file__).parents[2] / "examples" / "onnx_predict.py"
STORED_RUN = Path(__file__).parents[1] / "stored" / "format-1"

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")


@pytest.fixture(scope="module")
def onnxruntime():
    return pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")


@pytest.fixture(autouse=True)
def float32_prediction(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)


@pytest.fixture(scope="module")
def exported_path(onnxruntime, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    freqseg.export(STORED_RUN, path)
    return path


def run_script(monkeypatch, *paths):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", [SCRIPT.name, *map(str, paths)])
        for name in ("torch", "freqseg", "onnx"):
            patch.setitem(sys.modules, name, None)  # Importing it now raises.
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return freqseg.read_image(paths[-1])


def test_graph_without_spacing_is_the_bare_network(onnxruntime, exported_path):
    onnx.checker.check_model(exported_path)
    assert b"unet.py" not in exported_path.read_bytes() and b"windows.py" not in exported_path.read_bytes()
    network = freqseg.load(STORED_RUN, device="cpu").network
    shape = [count * step for count, step in zip((2, 5, 3), network.multiple, strict=True)]
    images = torch.randn(3, 1, *shape, generator=torch.Generator().manual_seed(0))
    (logits,) = onnxruntime.InferenceSession(exported_path).run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, network(images).detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("shape", "orientation", "degrees"),
    [
        ((40, 36, 12), [[0, 1], [1, 1], [2, 1]], 0),
        ((90, 70, 30), [[2, -1], [0, 1], [1, -1]], 0),
        ((40, 90, 12), [[1, -1], [2, -1], [0, 1]], 50),
    ],
)
def test_script_matches_predict_for_a_volume(
    exported_path, tmp_path, monkeypatch, shape, orientation, degrees
):
    x, y, z = np.indices(shape)
    inside = ((x - 15) ** 2 + (y - 20) ** 2 + (3 * (z - 6)) ** 2 < 64) | (
        (x - 33) ** 2 + (y - 6) ** 2 + (z - 5) ** 2 < 6
    )
    voxels = ((100 + 80 * inside + 10 * np.sin(x * y + z)) * np.exp(x / 90)).astype(np.float32)
    voxels[:, -2:], voxels[2, 2, 2], voxels[3, 3, 3] = -3000, 1e6, np.nan
    affine = nib.affines.from_matvec(
        Rotation.from_euler("x", degrees, degrees=True).as_matrix() * [-0.8, 1.1, 2.7]
    )
    nib.Nifti1Image(voxels, affine).as_reoriented(orientation).to_filename(tmp_path / "scan.nii")
    expected = freqseg.load(STORED_RUN, device="cpu").predict(tmp_path / "scan.nii")
    actual = run_script(monkeypatch, exported_path, tmp_path / "scan.nii", tmp_path / "mask.nii.gz")
    assert expected.array.any() and freqseg.score(actual.array, expected.array)[7].dice > 0.99
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-5)


def test_script_matches_predict_for_a_png(onnxruntime, create_model, save_model, tmp_path, monkeypatch):
    metadata = create_model(channel_names=("R", "G", "B")).metadata
    spec = NetworkSpec(
        name="fast-unet",
        dims=2,
        in_channels=3,
        classes=3,
        widths=(8, 8),
        strides=((1, 1), (2, 2)),
        kernels=((3, 3),) * 2,
    )
    methods = ("flatten", "masked-z-score", "relative")
    channels = [
        metadata.preprocessing.channels[0].model_copy(update={"method": m, "mean": 1, "spread": 1})
        for m in methods
    ]
    metadata = metadata.model_copy(
        update={
            "network": spec,
            "preprocessing": metadata.preprocessing.model_copy(
                update={"channels": tuple(channels), "crop": (24, 60)}
            ),
            "labels": LabelSpec((0, 9, 255), ("background", "a", "b")),
            "decoding": Decoding(window=(16, 16), overlap=0.25, mirror=True, single_part=()),
        }
    )
    torch.manual_seed(0)
    model = Model(metadata, spec.build(), torch.device("cpu"))
    model.network.head.bias.data.zero_()
    model.network.head.weight.data.normal_()
    freqseg.export(save_model(model, tmp_path), tmp_path / "model.onnx")
    for shape in ((70, 51), (20, 90)):
        pixels = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(*shape, 3)), (2, 2, 0))
        Image.fromarray((100 + 500 * pixels).clip(0, 255).astype(np.uint8)).save(tmp_path / "scan.png")
        expected = model.predict(tmp_path / "scan.png").array
        actual = run_script(
            monkeypatch, tmp_path / "model.onnx", tmp_path / "scan.png", tmp_path / "mask.png"
        )
        assert len(np.unique(expected)) > 1 and (actual.array != expected).mean() < 0.002


def test_network_only_export_takes_main_logits_and_has_no_control_flow(model, save_model, tmp_path):
    model.network.register_forward_hook(lambda module, inputs, output: {"aux": -output, "out": output})
    freqseg.export(
        save_model(model, tmp_path), tmp_path / "model.onnx", network=model.network, network_only=True
    )
    graph, images = onnx.load(tmp_path / "model.onnx"), np.ones((1, 1, 32, 32), np.float32)
    assert [node.op_type for node in graph.graph.node] == ["Conv"]
    assert ReferenceEvaluator(graph).run(None, {"images": images})[0][0, :, 0, 0].tolist() == [0, 10]


def test_export_of_a_cross_validation_run_names_a_fold(tmp_path):
    (tmp_path / "folds.json").write_text('{"format_version": 1, "fold_count": 2}')
    with pytest.raises(FreqsegError, match="fold-0"):
        freqseg.export(tmp_path, tmp_path / "model.onnx")
