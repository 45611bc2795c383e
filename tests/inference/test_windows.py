import pytest
import torch

from freqseg.inference import windows
from freqseg.inference.windows import predict_sliding_window

CPU = torch.device("cpu")


@pytest.mark.parametrize("overlap", [0, 0.3, 0.8])
@pytest.mark.parametrize("window", [(4, 8, 8), (16, 16, 64), (8, 12)])
@pytest.mark.parametrize("mirror", [False, True])
def test_voxelwise_network_output_is_independent_of_windows(monkeypatch, window, mirror, overlap):
    monkeypatch.setitem(windows.BATCH_VOXELS, "cpu", 600)
    monkeypatch.setitem(windows.ACTIVATION_VALUES, "cpu", 100)
    volume = torch.randn(3, 7, 21, 19, generator=torch.Generator().manual_seed(0))
    actual = torch.zeros_like(volume)
    for box, values in predict_sliding_window(lambda batch: batch, volume, window, overlap, mirror, CPU):
        actual[:, *box] += values  # Summing reveals a box that is repeated or missing.
    torch.testing.assert_close(actual, volume.softmax(0))


def test_batch_size_shrinks_with_class_count(monkeypatch):
    monkeypatch.setitem(windows.BATCH_VOXELS, "cpu", 8 * 64)
    batch_sizes = set()

    def record_batch(batch):
        batch_sizes.add(len(batch))
        return batch

    list(
        predict_sliding_window(
            record_batch, torch.zeros(32, 1, 32, 32), (8, 8), 0, False, CPU, class_count=32
        )
    )
    assert batch_sizes == {2}
