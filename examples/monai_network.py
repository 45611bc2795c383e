"""A 3-D MONAI network, with MONAI's targets: MetaTensors of float class indices, (B, 1, H, W, D).

MONAI 1.6.2 needs an older torch: tests/peers/requirements.txt describes a suitable environment.
"""

import torch
from monai.data import DataLoader, Dataset
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureTyped, RandFlipd
from pytorch_loop import compute_dice

import freqseg


def main() -> None:
    torch.manual_seed(0)
    labels = (freqseg.low_pass(torch.randn(16, 1, 16, 16, 8), cutoff=0.15) > 0).float()
    cases = [{"image": label + 0.3 * torch.randn_like(label), "label": label} for label in labels]
    keys = ["image", "label"]
    transforms = Compose([EnsureTyped(keys), RandFlipd(keys, prob=0.5)]).set_random_state(0)
    loader = DataLoader(Dataset(cases, transforms), batch_size=4)

    model = UNet(3, in_channels=1, out_channels=2, channels=(8, 16), strides=(2,), num_res_units=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    dice_loss = DiceLoss(to_onehot_y=True, softmax=True)
    fourier = freqseg.FourierLoss(band="low", cutoff_mm=4, spacing=(1, 1, 3))
    lrfs = freqseg.LRFS(model, layer="model.1.submodule")  # The deepest block.

    for _ in range(8):
        for batch in loader:
            images, target = batch["image"], batch["label"]
            logits = model(images)
            total = dice_loss(logits, target) + fourier(logits, target) + lrfs(images)
            optimizer.zero_grad()
            total.backward()
            optimizer.step()

    dice = compute_dice(logits, target[:, 0])
    print(f"κ_mid {lrfs.kappa_mid:.2f}, κ_high {lrfs.kappa_high:.2f}, Dice {dice:.2f}")


if __name__ == "__main__":
    main()
