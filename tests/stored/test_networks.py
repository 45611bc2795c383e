"""One small model of each network, trained by freqseg 0.1.0. Never regenerate these directories."""

import json
from math import prod
from pathlib import Path

import pytest
import torch

import freqseg

RUN_DIRECTORIES = sorted((Path(__file__).parent / "version-0.1.0" / "networks").iterdir())


@pytest.mark.parametrize("run_directory", RUN_DIRECTORIES, ids=lambda path: path.name)
def test_stored_network_gives_unchanged_logits(run_directory):
    stored = json.loads((run_directory / "expected.json").read_text())
    shape, expected = stored["shape"], torch.tensor(stored["logits"])
    images = torch.sin(torch.arange(prod(shape), dtype=torch.float64) ** 2 / 977).float().view(1, 1, *shape)
    with torch.no_grad():
        logits = freqseg.load(run_directory, device="cpu").network(images).flatten()
    torch.testing.assert_close(logits[:: len(logits) // 200 | 1], expected, atol=1e-4, rtol=1e-4)
