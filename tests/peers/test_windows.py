"""Sliding-window inference against MONAI's."""

import torch
from monai.inferers import sliding_window_inference

from freqseg.inference.windows import predict_sliding_window


@torch.no_grad()
def test_gaussian_blending_matches_monai():
    torch.manual_seed(0)
    network, volume = torch.nn.Conv2d(1, 3, 5, padding=2), torch.randn(1, 1, 32, 24)
    actual = torch.zeros(3, *volume.shape[1:])
    for box, probabilities in predict_sliding_window(
        network, volume, (16, 16), 0.5, False, torch.device("cpu")
    ):
        actual[:, *box] += probabilities
    expected = sliding_window_inference(volume, 16, 1, lambda x: network(x).softmax(1), 0.5, "gaussian")
    # MONAI clamps the weights in a window's corners from below, so the borders differ.
    torch.testing.assert_close(actual[:, 0, 4:-4, 4:-4], expected[0, :, 4:-4, 4:-4], atol=5e-3, rtol=0)
