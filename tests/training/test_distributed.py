"""Two CPU processes on loopback."""

import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import freqseg

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

SINGLE_STEP_SCRIPT = """
import sys, torch
from safetensors.torch import save_file
from freqseg import LRFS, CrossEntropyLoss, hardware
from freqseg.training.batches import Batch
from freqseg.training.objective import LossTerm, Objective
from freqseg.training.distributed import DistributedContext, init_process_group
from freqseg.training.trainer import Trainer

hardware.has_bfloat16 = lambda device: False
inputs = {}

def generate_batch(rng):
    inputs["images"] = torch.from_numpy(rng.normal(size=(2, 1, 12, 12))).float()
    return Batch(inputs["images"], (inputs["images"] > 0).long(), [])

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv2d(4, 2, 1))
network.unused = torch.nn.Parameter(torch.ones(1))
objective = Objective(network, 2, {"ce": LossTerm(CrossEntropyLoss(), 1)}, LRFS(network, "1", weight=0.5))
context = DistributedContext.from_environment()
with init_process_group(context, "cpu"):
    optimizers = [torch.optim.SGD(network.parameters(), 1)]
    options = {"seed": 0, "clip_norm": 0, "context": context, "find_unused_parameters": True}
    Trainer(network, generate_batch, objective, optimizers, lambda _: 1, **options).run_step(0, 0)
save_file(network.state_dict() | inputs, f"{sys.argv[1]}/{context.rank}.safetensors")
"""


def run_torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [sys.executable, *launcher, *rendezvous, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_two_ranks_take_the_step_of_one_process_on_both_batches(tmp_path):
    (tmp_path / "step.py").write_text(SINGLE_STEP_SCRIPT)
    run_torchrun(tmp_path / "step.py", tmp_path)
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in range(2))
    assert not torch.equal(first["images"], second["images"])
    images = torch.cat([first["images"], second["images"]])

    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv2d(4, 2, 1)
    )
    lrfs = freqseg.LRFS(network, "1", weight=0.5)
    loss = torch.nn.functional.cross_entropy(network(images), (images[:, 0] > 0).long())
    penalty = lrfs(images)
    assert penalty > 0
    (loss + penalty).backward()
    for name, weight in network.named_parameters():
        for result in (first, second):
            torch.testing.assert_close(result[name], weight - weight.grad, atol=1e-5, rtol=1e-4)


def test_two_ranks_resume_a_timed_run_with_lrfs_and_validation(small_sites, tmp_path, step_recorder):
    options = {"data.batch": 2, "loss.lrfs": 1e-3}
    with pytest.raises(KeyboardInterrupt):
        freqseg.train(
            small_sites["source"],
            tmp_path,
            minutes=0.1,
            settings=options,
            device="cpu",
            callback=step_recorder(1),
        )
    output = run_torchrun(
        "-m",
        "freqseg",
        "train",
        small_sites["source"],
        "-o",
        tmp_path,
        "--resume",
        "--device=cpu",
        "--no-report",
    )
    assert output.count("Resuming from step") == output.count("Validation Dice") == 1
    assert json.loads((tmp_path / "run.json").read_text())["finished"]
    with (tmp_path / "log.csv").open() as file:
        assert np.isfinite(float(list(csv.DictReader(file))[-1]["kappa_mid"]))


FOLDS_SCRIPT = """
import os, sys, torch
import freqseg

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused_head = torch.nn.Conv3d(1, 3, 1), torch.nn.Conv3d(1, 3, 1)

    def forward(self, images):
        return {"out": self.head(images), "unused": self.unused_head(images).flatten(1)}

data = sys.argv[1] if os.environ["RANK"] == "0" else "only rank 0 reads the data"
freqseg.train(data, sys.argv[2], steps=3, folds=2, network=Network, device="cpu", report=False)
"""


def test_only_rank_0_reads_data_in_a_cross_validation_with_an_unused_head(small_sites, tmp_path):
    (tmp_path / "folds.py").write_text(FOLDS_SCRIPT)
    run_torchrun(tmp_path / "folds.py", small_sites["source"], tmp_path / "run")
    assert len(json.loads((tmp_path / "run/validation.json").read_text())["cases"]) == 5
    assert not list(tmp_path.rglob(".prepared-cases"))
