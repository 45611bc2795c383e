"""LRFS under autocast, compilation, checkpointing, copying and distributed training."""

import copy
import gc
import pickle
import sys

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from freqseg import LRFS, FreqsegError

from .reference import (
    assert_matches_reference,
    build_network,
    compute_reference,
    create_images,
    flatten_gradients,
    record_calls,
)


@pytest.mark.parametrize("change", ["other images", "images edited", "weights stepped"])
def test_stale_features_are_never_used(change):
    model, images = build_network(), create_images()
    lrfs = LRFS(model, "encoder", weight=1)
    output = model(images)
    if change == "weights stepped":
        output.sum().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
    else:
        images = images.flip(0) if change == "other images" else images.mul_(2)
    torch.testing.assert_close(lrfs(images), compute_reference(model.encoder, images)[0])


def test_model_state_and_random_state_are_unchanged():
    model = build_network(nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True), nn.Dropout())
    keys, images = list(model.state_dict()), create_images()
    lrfs = LRFS(model, "encoder")
    output = model(images)
    torch.rand(3)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    (output.mean() + lrfs(images)).backward()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert list(state) == keys and torch.equal(torch.get_rng_state(), random_state)
    lrfs.remove()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    with pytest.raises(FreqsegError, match="removed"):
        lrfs(images)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deep", "pickle"]
)
def test_model_can_be_copied_between_forward_and_backward(clone):
    model, images = build_network(), create_images()
    lrfs = LRFS(model, "encoder", weight=1)
    model(images)
    clone(model)(2 * images)
    copied_model, copied_lrfs = clone((model, lrfs))
    calls = record_calls(model.encoder[0]), record_calls(copied_model.encoder[0])
    copied_model(images)
    torch.testing.assert_close(copied_lrfs(images), lrfs(images))
    assert [len(c) for c in calls] == [2, 3]


@pytest.mark.parametrize("scale_free", [False, True])
@pytest.mark.parametrize("level", [0.0, 3.7])
def test_constant_images_add_zero_penalty(level, scale_free):
    model, images = build_network(), create_images()
    lrfs = LRFS(model, "encoder", weight=1, scale_free=scale_free)
    penalty, kappas, gradient = compute_reference(model.encoder, images[:2], scale_free=scale_free)
    images[2:] = level
    penalty_value = lrfs(images)
    penalty_value.backward()
    torch.testing.assert_close((penalty_value, lrfs.kappa_mid), (penalty / 2, kappas[0].mean()))
    torch.testing.assert_close(flatten_gradients(model.encoder), gradient / 2)
    model.zero_grad()
    lrfs(images[2:]).backward()
    assert flatten_gradients(model.encoder).abs().max() == 0


def test_constant_encoder_has_finite_gradient():
    model = build_network()
    nn.init.zeros_(model.encoder[-1].weight)
    LRFS(model, "encoder", scale_free=True)(create_images()).backward()
    assert flatten_gradients(model.encoder).isfinite().all()


def test_accumulated_gradient_equals_full_batch_gradient():
    model, images = build_network(), create_images()
    lrfs, expected = LRFS(model, "encoder", weight=1), compute_reference(model.encoder, images)[2]
    for chunk in images.chunk(2):
        model(chunk)
        (lrfs(chunk) / 2).backward()
    torch.testing.assert_close(flatten_gradients(model.encoder), expected)


def test_scale_free_kappa_ignores_the_features_scale_and_offset():
    model, images, kappas = build_network(), create_images(), []
    for _ in range(2):
        lrfs = LRFS(model, "encoder", scale_free=True)
        lrfs(images)
        kappas.append((lrfs.kappa_mid, lrfs.kappa_high))
        model.encoder[-1].weight.data *= 50
        model.encoder[-1].bias.data += 9
    torch.testing.assert_close(*kappas)


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside autocast", "after it"])
def test_bfloat16_does_not_inflate_kappa(is_inside):
    model, noise = build_network(), create_images(4, 1, 32, 32)
    images = nn.functional.interpolate(noise[..., :8, :8], 32, mode="bicubic") * torch.hann_window(32).outer(
        torch.hann_window(32)
    )
    expected, measured = compute_reference(model.encoder, images)[1].mean(1), {}
    for precise in (True, False):
        lrfs = LRFS(model, "encoder", precise=precise)
        with torch.autocast("cpu", torch.bfloat16):
            model(images)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_inside):
            penalty_value = lrfs(images)
        penalty_value.backward()
        assert penalty_value.dtype == torch.float32
        measured[precise] = torch.stack([lrfs.kappa_mid, lrfs.kappa_high]) / expected
    assert measured[True].tolist() == pytest.approx([1, 1], rel=0.02)
    assert measured[False][1] > 1.5


def test_autocast_features_are_reused_when_rounding_is_harmless():
    model, images = build_network(nn.Dropout()), create_images()
    lrfs, calls = LRFS(model, "encoder"), record_calls(model.encoder)
    torch.manual_seed(7)
    with torch.autocast("cpu", torch.bfloat16):
        model(images)
    lrfs(images)
    assert len(calls) == 3
    assert lrfs.kappa_high.item() == pytest.approx(
        compute_reference(model.encoder, images)[1][1].mean().item(), rel=0.02
    )


class ConditionedNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build_network()

    def forward(self, x, gain):
        return self.inner(x * gain)


@pytest.mark.parametrize("use_keywords", [False, True])
def test_extra_arguments_are_forwarded(use_keywords):
    model, images, gain = ConditionedNetwork(), create_images(), torch.full((4, 1, 1, 1), 2.0)
    lrfs = LRFS(model, "inner.encoder", samples=2)
    model(gain=gain, x=images) if use_keywords else model(images, gain)
    lrfs(images)
    torch.testing.assert_close(
        lrfs.kappa_mid, 2 * compute_reference(model.inner.encoder, 2 * images[:2])[1][0].mean()
    )


def test_a_compiled_model_stays_one_graph():
    model = build_network(nn.BatchNorm2d(4))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_matches_reference(model, LRFS(compiled, "encoder"), create_images(), compiled)


def check_rank_gradients(rank, store, expected):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(build_network(nn.BatchNorm2d(4)))
    lrfs, images = LRFS(model, "encoder", weight=1), create_images().chunk(2)[rank]
    for _ in range(2):
        model.zero_grad()
        (0 * model(images).sum() + lrfs(images)).backward()
    torch.testing.assert_close(flatten_gradients(model.module.encoder), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_two_processes_average_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    expected = (
        sum(
            compute_reference(build_network(nn.BatchNorm2d(4)).encoder, half)[2]
            for half in create_images().chunk(2)
        )
        / 2
    )

    def run_rank(rank):
        torch.set_num_threads(1)  # The parent's thread pool does not survive the fork.
        check_rank_gradients(rank, tmp_path / "store", expected)
        gc.collect()  # A model that outlives its group can deadlock in the group's destructor.
        distributed.destroy_process_group()

    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_replays_dropout_without_synchronisation():
    model, images = build_network(nn.Dropout()).cuda(), create_images().cuda()
    lrfs = LRFS(model, "encoder")
    lrfs(images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (model(images).mean() + lrfs(images)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    smooth = 1 + 1e-2 * images  # Unshared noise would exceed this change.
    model(smooth)
    lrfs(smooth)
    assert lrfs.kappa_mid < 2


def test_feature_layer_inside_checkpoint_matches_equations():
    model = build_network(nn.Dropout())
    model.forward = lambda x: model.head(checkpoint(model.encoder, x, use_reentrant=False))
    assert_matches_reference(model, LRFS(model, "encoder.3"), create_images())


class CheckpointedNetwork(nn.Module):
    """`use_reentrant=None` disables checkpointing."""

    def __init__(self, use_reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.use_reentrant, self.stem, self.bottom = use_reentrant, nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 1)
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 3))

    def forward(self, images):
        if self.use_reentrant is None:
            return self.bottom(self.block(self.stem(images)))
        return self.bottom(checkpoint(self.block, self.stem(images), use_reentrant=self.use_reentrant))


@pytest.mark.parametrize("samples", [None, 2])
@pytest.mark.parametrize(
    ("use_reentrant", "layer"), [(False, "block.2"), (False, "block"), (False, "bottom"), (True, "bottom")]
)
def test_checkpointing_changes_neither_gradient_nor_running_statistics(use_reentrant, layer, samples):
    def run_step(use_reentrant, use_lrfs):
        model, images = CheckpointedNetwork(use_reentrant), create_images()
        lrfs = LRFS(model, layer, weight=1, reference_high=0.01, samples=samples)
        (0 * model(images).sum() + (lrfs(images) if use_lrfs else 0)).backward()
        return model

    model = run_step(use_reentrant, use_lrfs=True)
    torch.testing.assert_close(flatten_gradients(model), flatten_gradients(run_step(None, use_lrfs=True)))
    expected_state = run_step(use_reentrant, use_lrfs=False).state_dict()
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)


@pytest.mark.parametrize("gradient", ["both", "stopped"])
@pytest.mark.parametrize("has_main_pass", [True, False])
def test_feature_layer_inside_reentrant_checkpoint_raises(gradient, has_main_pass):
    model, images = CheckpointedNetwork(use_reentrant=True), create_images()
    lrfs = LRFS(model, "block", gradient=gradient)
    if has_main_pass:
        model(images)
    with pytest.raises(FreqsegError, match="use_reentrant=False"):
        lrfs(images)
