"""The Fourier loss and LRFS in a LightningModule, with mixed precision. Needs `pip install lightning`."""

import lightning
import torch
from pytorch_loop import build_network, compute_dice, generate_blobs
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import freqseg


class Segmenter(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = build_network()
        self.loss = freqseg.FourierLoss(band="low", divisor=4)
        self.lrfs = freqseg.LRFS(self.network, layer="encoder")  # Not a module, so checkpoints are unchanged.

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        total = self.loss(self.network(images), labels) + self.lrfs(images)
        self.log_dict({"kappa_mid": self.lrfs.kappa_mid, "kappa_high": self.lrfs.kappa_high}, prog_bar=True)
        return total

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main() -> None:
    torch.manual_seed(0)
    model = Segmenter()
    trainer = lightning.Trainer(
        max_epochs=1,
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(*generate_blobs(480)), batch_size=4))
    images, labels = generate_blobs(8)
    print(f"Dice {compute_dice(model.network(images), labels):.2f}")


if __name__ == "__main__":
    main()
