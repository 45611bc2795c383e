"""Jobs that use nnU-Net: `with_nnunet.py JOB ARGUMENTS_AS_JSON` prints the job's seconds.

Environment variables name nnU-Net's directories. It uses one process for each core, and preprocesses only
one configuration.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager


def prepare_dataset(configuration) -> None:
    core_count = torch.get_num_threads()
    planning.extract_fingerprints([1], num_processes=core_count, verbose=False)
    planning.plan_experiments([1])
    if configuration:
        planning.preprocess([1], configurations=[configuration], num_processes=[core_count])


def predict_masks(inputs, out, device) -> None:
    """Use the planned 2-D network, one fold and no mirroring. Its speed does not depend on its weights."""
    (directory,) = Path(os.environ["nnUNet_preprocessed"]).iterdir()  # noqa: SIM112
    plans, dataset = (
        PlansManager(str(directory / "nnUNetPlans.json")),
        json.loads((directory / "dataset.json").read_text()),
    )
    configuration = plans.get_configuration("2d")
    network = get_network_from_plans(
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
        1,
        len(dataset["labels"]),
        allow_init=False,
        deep_supervision=False,
    )
    network.decoder.seg_layers[-1].bias.data[0] = 100  # Empty masks are the fastest to write.
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device(device), allow_tqdm=False)
    predictor.manual_initialization(
        network, plans, configuration, [network.state_dict()], dataset, "nnUNetTrainer", None
    )
    scans = sorted(Path(inputs).iterdir())
    Path(out).mkdir()
    masks = [str(Path(out, scan.name.removesuffix(".nii.gz"))) for scan in scans]
    predictor.predict_from_files_sequential([[str(scan)] for scan in scans], masks)


if __name__ == "__main__":
    start = time.perf_counter()
    {"prepare": prepare_dataset, "predict": predict_masks}[sys.argv[1]](**json.loads(sys.argv[2]))
    print(time.perf_counter() - start)
