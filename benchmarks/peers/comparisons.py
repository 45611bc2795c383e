"""The comparisons. Each yields (input description, freqseg's timing, the peer's timing)."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import inputs
import numpy as np
from runner import Runner, Timing

import freqseg

type Rows = Iterator[tuple[str, Timing, Timing]]

GRID_2D = {"spacing": [0.729, 0.729], "patch": [192, 192], "batch": 16, "centre_crop": True}
GRID_3D = {"spacing": [2.0, 1.6, 1.6], "patch": [48, 96, 96], "batch": 2}
PAPER_STEP_COUNT = 1500
TRAINING_STEP_COUNT = 60
SITES = ("UCL", "BIDMC")


def get_prostate_directory(runner: Runner, site: str = "RUNMC") -> Path:
    return runner.data_directory / "prostate" / site


def prepare_hippocampus(runner: Runner) -> Path:
    return inputs.copy_cases(runner.data_directory / "hippocampus", runner.cache_directory / "hippocampus")


def generate_ct(runner: Runner) -> Path:
    return inputs.write_ct(runner.cache_directory / "ct", range(6))


def prepare_prediction_inputs(runner: Runner) -> dict[str, tuple[Path, Path]]:
    """Return the training data and a directory of scans, by description."""
    one_case = inputs.copy_cases(
        get_prostate_directory(runner, "UCL"), runner.cache_directory / "one-prostate", slice(1)
    )
    return {
        "1 prostate MRI": (get_prostate_directory(runner), one_case / "images"),
        "13 prostate MRI": (get_prostate_directory(runner), get_prostate_directory(runner, "UCL") / "images"),
        "1 CT": (
            generate_ct(runner),
            inputs.write_ct(runner.cache_directory / "one-ct", range(6, 7)) / "images",
        ),
    }


def _build_resunet_settings(grid: dict) -> dict:
    settings = {f"data.{key}": value for key, value in grid.items()}
    settings |= {"loss.lrfs": 0.0, "split.validation": 0.0}
    if len(grid["patch"]) == 3:  # MONAI's 3-D elastic deformation would dominate its time.
        settings |= {"data.dims": 3, "data.centre_crop": False, "data.labelled_slices": False}
        settings |= {"data.normalise": "z-score", "augment.elastic": 0.0, "augment.tilt": False}
    return settings


def _compare_training(runner: Runner, name: str, data: Path, class_count: int, grid: dict) -> Rows:
    """Time a whole command of `TRAINING_STEP_COUNT` steps, and one step in Python after the warm-up."""
    settings = _build_resunet_settings(grid)
    arguments = {"data": data, "step_count": TRAINING_STEP_COUNT, "device": runner.device}
    options = ["--recipe", "lrfs-resunet", "--steps", TRAINING_STEP_COUNT, "--device", runner.device]
    options += [
        argument for key, value in settings.items() for argument in ("--set", f"{key}={json.dumps(value)}")
    ]
    command = runner.time_command("train", data, "-o", runner.create_output_path(), *options)
    call = runner.time_job(
        "freqseg",
        "step",
        out=runner.create_output_path(),
        recipe="lrfs-resunet",
        settings=settings,
        **arguments,
    )
    for use_float32 in (False, True) if grid in (GRID_2D, GRID_3D) else (False,):
        peer = {
            "out": runner.create_output_path(),
            "grid": grid,
            "class_count": class_count,
            "elastic": 0.25,
            "use_float32": use_float32,
        }
        title = name + ", peer in float32" * use_float32
        yield title, Timing(command, call.python), runner.time_job("monai", "step", **peer, **arguments)


def compare_training_2d(runner: Runner) -> Rows:
    yield from _compare_training(runner, "prostate, 16 × 192²", get_prostate_directory(runner), 2, GRID_2D)
    small_grid = GRID_2D | {"spacing": [1.46, 1.46], "patch": [96, 96], "batch": 8}
    yield from _compare_training(runner, "prostate, 8 × 96²", get_prostate_directory(runner), 2, small_grid)


def compare_training_3d(runner: Runner) -> Rows:
    yield from _compare_training(runner, "CT, 2 × 48×96²", generate_ct(runner), 5, GRID_3D)
    small_grid = {"spacing": [1.0, 1.0, 1.0], "patch": [48, 48, 48], "batch": 2}
    yield from _compare_training(runner, "hippocampus, 2 × 48³", prepare_hippocampus(runner), 3, small_grid)


def _score_sites(runner: Runner, library: str, run: Path) -> np.ndarray:
    """Return the whole-volume and per-slice Dice at each site."""
    scores = []
    for site in SITES:
        masks, data = runner.create_output_path(), get_prostate_directory(runner, site)
        runner.time_job(library, "predict", run=run, inputs=data / "images", out=masks, device=runner.device)
        cases = freqseg.evaluate(masks, data / "labels", protocol="lrfs").as_json()["cases"]
        scores += [100 * fmean(case[metric] for case in cases) for metric in ("dice", "slice_dice")]
    print(f"{library}: Dice and slice Dice at {' and '.join(SITES)}: {np.round(scores, 1)}", file=sys.stderr)
    return np.array(scores)


def compare_time_to_dice(runner: Runner) -> Rows:
    """Double the default recipe's steps until it matches the paper's recipe in MONAI on all four scores."""
    data, run, step_count = get_prostate_directory(runner), runner.create_output_path(), 100
    options = {"grid": GRID_2D, "class_count": 2, "elastic": 0.5, "device": runner.device}
    peer_timing = runner.time_job("monai", "step", data=data, out=run, step_count=PAPER_STEP_COUNT, **options)
    peer_scores = _score_sites(runner, "monai", run)
    print(f"monai: {PAPER_STEP_COUNT} steps in {peer_timing.command:.0f} s", file=sys.stderr)
    while True:
        runs = [runner.create_output_path() for _ in range(3)]
        seconds = [
            runner.time_command(
                "train", data, "-o", run, "--steps", step_count, "--seed", seed, "--device", runner.device
            )
            for seed, run in enumerate(runs)
        ]
        print(f"freqseg: {step_count} steps in {np.round(seconds, 1)} s", file=sys.stderr)
        if all((_score_sites(runner, "freqseg", run) >= peer_scores).all() for run in runs):
            break
        step_count *= 2
    timing = runner.time_job(
        "freqseg", "train", data=data, out=runner.create_output_path(), steps=step_count, device=runner.device
    )
    name = f"{step_count} steps against {PAPER_STEP_COUNT}"
    yield (
        name,
        Timing(fmean(seconds), timing.python),
        Timing(peer_timing.command, PAPER_STEP_COUNT * peer_timing.python),
    )


def _time_prediction(runner: Runner, run: Path, scans: Path, masks: Path) -> Timing:
    options = ("--device", runner.device, "--no-report", "--overwrite")
    command = runner.time_command("predict", run, scans, "-o", masks, *options)
    call = runner.time_job(
        "freqseg", "predict", run=run, inputs=scans, out=runner.create_output_path(), device=runner.device
    )
    return Timing(command, call.python)


def compare_same_network(runner: Runner) -> Rows:
    """Predict with the same ResUNet weights in both libraries, with overlap 0.25 and one mirrored pass."""
    for name, (data, scans) in prepare_prediction_inputs(runner).items():
        run, masks, peer_masks = (
            runner.cache_directory / f"resunet-{data.name}",
            runner.create_output_path(),
            runner.create_output_path(),
        )
        settings = _build_resunet_settings(
            GRID_3D if data == generate_ct(runner) else GRID_2D | {"centre_crop": False}
        )
        settings |= {"predict.mirror": True, "data.foreground": 0.6, "loss.cross_entropy": 1.0}
        if not run.exists():
            freqseg.train(data, run, steps=200, recipe="lrfs-resunet", settings=settings, report=False)
        timing = _time_prediction(runner, run, scans, masks)
        peer = runner.time_job(
            "monai", "predict", run=run, inputs=scans, out=peer_masks, device=runner.device
        )
        pairs = [
            [freqseg.read_image(directory / path.name).array for directory in (masks, peer_masks)]
            for path in scans.iterdir()
        ]
        agreement = fmean((a == b)[(a > 0) | (b > 0)].mean() for a, b in pairs)
        print(f"{name}: the masks agree on {agreement:.1%} of their foreground", file=sys.stderr)
        assert agreement > 0.8, "The masks of the two libraries differ too much."
        yield name, timing, peer


def _train_default_model(runner: Runner, data: Path) -> Path:
    """Use the recipe that is planned for the default budget, but train for fewer steps."""
    if not (run := runner.cache_directory / f"default-{data.name}-{runner.device}").exists():
        recipe = freqseg.plan_training(data, device=runner.device)
        settings = recipe.model_dump(include={"data", "network", "augment", "predict"}, exclude_none=True)
        freqseg.train(data, run, steps=200, settings=settings, report=False, device=runner.device)
    return run


def _prepare_nnunet_environment(runner: Runner, data: Path) -> dict[str, str]:
    class_count = {generate_ct(runner): 5, prepare_hippocampus(runner): 3}.get(data, 2)
    return inputs.convert_for_nnunet(
        data, runner.create_output_path(), class_count, "CT" if data == generate_ct(runner) else "MRI"
    )


def compare_default_networks(runner: Runner) -> Rows:
    environments = {}
    for name, (data, scans) in prepare_prediction_inputs(runner).items():
        if data not in environments:
            environments[data] = _prepare_nnunet_environment(runner, data)
            runner.time_job("nnunet", "prepare", environments[data], configuration=None)
        timing = _time_prediction(
            runner, _train_default_model(runner, data), scans, runner.create_output_path()
        )
        options = {"inputs": scans, "out": runner.create_output_path(), "device": runner.device}
        yield name, timing, runner.time_job("nnunet", "predict", environments[data], **options)


def compare_evaluation(runner: Runner) -> Rows:
    datasets = {
        "512²×200, 4 classes": (1, (512, 512, 200), (0.8, 0.8, 2.0), 4, 1.5),
        "the same, poor masks": (1, (512, 512, 200), (0.8, 0.8, 2.0), 4, 8.0),
        "40 of 36×50×36, 2 classes": (40, (36, 50, 36), (1.0, 1.0, 1.0), 2, 0.7),
    }
    for name, shapes in datasets.items():
        directory = inputs.write_masks(runner.cache_directory / f"masks-{shapes[-1]}", *shapes)
        pair = {"predicted": directory / "masks", "reference": directory / "labels"}
        files = runner.create_output_path(".json"), runner.create_output_path(".json")
        command = runner.time_command("evaluate", *pair.values(), "-o", files[0])
        timing = Timing(command, runner.time_job("freqseg", "evaluate", **pair).python)
        peer_timing = runner.time_job("monai", "evaluate", out=files[1], **pair)
        actual, expected = (json.loads(file.read_text())["mean"] for file in files)
        np.testing.assert_allclose([actual[key] for key in expected], list(expected.values()), rtol=1e-5)
        yield name, timing, peer_timing


def compare_preparation(runner: Runner) -> Rows:
    """`inspect` writes its page. Preparation ends at the first step; the command's includes that step."""
    datasets = {
        "13 prostate MRI": get_prostate_directory(runner),
        "200 hippocampus MRI": prepare_hippocampus(runner),
        "6 CT": generate_ct(runner),
    }
    for name, data in datasets.items():
        peer_timing = runner.time_job(
            "nnunet", "prepare", _prepare_nnunet_environment(runner, data), configuration="3d_fullres"
        )
        command = runner.time_command("inspect", data, "-o", runner.create_output_path(".html"))
        call = runner.time_job("freqseg", "inspect", data=data, out=runner.create_output_path(".html"))
        yield f"`inspect`, {name}", Timing(command, call.python), peer_timing
        options = ["--steps", 1, "--device", runner.device]
        command = runner.time_command(
            "train", data, "-o", runner.create_output_path(), *options, until="step 1,"
        )
        call = runner.time_job(
            "freqseg", "prepare", data=data, out=runner.create_output_path(), device=runner.device
        )
        yield f"`train`, {name}", Timing(command, call.python), peer_timing


COMPARISONS = {
    "train-2d": (compare_training_2d, "monai"),
    "train-3d": (compare_training_3d, "monai"),
    "race": (compare_time_to_dice, "monai"),
    "predict-same": (compare_same_network, "monai"),
    "predict-default": (compare_default_networks, "nnunet"),
    "evaluate": (compare_evaluation, "monai"),
    "prepare": (compare_preparation, "nnunet"),
}
