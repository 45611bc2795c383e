"""The LRFS paper's equations in float64, and a small network to test them on."""

import copy
from collections import OrderedDict

import torch
from torch import nn


def build_network(*middle_layers: nn.Module, axis_count: int = 2) -> nn.Sequential:
    conv = {2: nn.Conv2d, 3: nn.Conv3d}[axis_count]
    torch.manual_seed(0)
    encoder = nn.Sequential(conv(1, 4, 3, padding=1), *middle_layers, nn.Tanh(), conv(4, 6, 3, stride=2))
    return nn.Sequential(OrderedDict(encoder=encoder, act=nn.ReLU(inplace=True), head=conv(6, 2, 1)))


def create_images(*shape: int) -> torch.Tensor:
    return torch.randn(shape or (4, 1, 13, 16), generator=torch.Generator().manual_seed(1))


def compute_reference(encoder, images, references=(1.0, 1.0), stopped=False, scale_free=False):
    """Eq. 2–7 at weight 1, on a float64 copy: the penalty, each sample's two κ, and the gradient."""
    encoder, images, dims = copy.deepcopy(encoder).double(), images.double(), tuple(range(2, images.ndim))
    encoder.zero_grad()
    frequencies = torch.meshgrid(*(2 * torch.fft.fftfreq(n) for n in images.shape[2:]), indexing="ij")
    k = torch.stack(frequencies).square().mean(0).sqrt()

    def encode(x):
        torch.manual_seed(7)
        return encoder(x)

    def compute_norm(x):
        return x.flatten(1).norm(dim=1)

    kappas, features = [], encode(images)
    for cutoff in (0.3, 0.7):
        filtered = torch.fft.ifftn(torch.fft.fftn(images, dim=dims) * (k < cutoff), dim=dims).real
        kappa = compute_norm(
            features - (encode(filtered).detach() if stopped else encode(filtered))
        ) / compute_norm(images - filtered)
        if scale_free:
            kappa = (
                kappa
                * compute_norm(images - images.mean(dims, True))
                / compute_norm(features - features.mean(dims, True))
            )
        kappas.append(kappa)
    penalty = ((1 - kappas[0] / references[0]).relu() + (kappas[1] / references[1] - 1).relu()).mean()
    penalty.backward()
    return penalty.float(), torch.stack(kappas).detach().float(), flatten_gradients(encoder)


def flatten_gradients(module):
    return torch.cat([p.grad.flatten() for p in module.parameters()]).float()


def record_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def assert_matches_reference(model, lrfs, images, forward=None):
    """Set the references to the median κ, so that each hinge is active on half of the samples."""
    selected_images, options = (
        images[: lrfs.samples],
        {"stopped": lrfs.gradient == "stopped", "scale_free": lrfs.scale_free},
    )
    references = compute_reference(model.encoder, selected_images, **options)[1].quantile(0.5, dim=1).tolist()
    penalty, kappas, gradient = compute_reference(model.encoder, selected_images, references, **options)
    lrfs.weight, (lrfs.reference_mid, lrfs.reference_high) = 1.0, references
    torch.manual_seed(7)
    (forward or model)(images)
    actual = lrfs(images)
    model.zero_grad()
    actual.backward()
    torch.testing.assert_close(actual, penalty)
    torch.testing.assert_close(torch.stack([lrfs.kappa_mid, lrfs.kappa_high]), kappas.mean(1))
    torch.testing.assert_close(flatten_gradients(model.encoder), gradient, rtol=1e-4, atol=1e-5)
    assert lrfs.active_mid == lrfs.active_high == 0.5 and not lrfs.kappa_mid.requires_grad
