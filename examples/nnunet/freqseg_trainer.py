"""An nnU-Net v2 trainer that adds the Fourier loss and LRFS to nnU-Net's own loss.

nnUNet_extTrainer=examples/nnunet nnUNetv2_train DATASET 2d 0 -tr FreqsegTrainer
"""

from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor

import freqseg


class FreqsegTrainer(nnUNetTrainer):
    def initialize(self) -> None:
        super().initialize()
        last_stage = self.configuration_manager.network_arch_init_kwargs["n_stages"] - 1
        self.lrfs = freqseg.LRFS(self.network, layer=f"encoder.stages.{last_stage}")
        self.fourier = freqseg.FourierLoss(
            band="low", divisor=4, activation="sigmoid" if self.label_manager.has_regions else "softmax"
        )
        self.nnunet_loss, self.loss = self.loss, self.compute_total_loss

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        # Move the images here, so that LRFS receives the same tensor object as the network.
        self.images = batch["data"].to(self.device, non_blocking=True)
        return super().train_step({**batch, "data": self.images})

    def compute_total_loss(self, output: Any, target: Any) -> Tensor:
        logits, labels = (output[0], target[0]) if self.enable_deep_supervision else (output, target)
        mask = None
        if self.label_manager.has_ignore_label and self.label_manager.has_regions:
            labels, mask = labels[:, :-1], labels[:, -1] == 0
        elif self.label_manager.has_ignore_label:
            mask = labels != self.label_manager.ignore_label
        total = self.nnunet_loss(output, target) + self.fourier(logits, labels, mask)
        if torch.is_grad_enabled() and self.current_epoch >= self.num_epochs // 10:
            total = total + self.lrfs(self.images)
        return total

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        super().on_train_epoch_end(train_outputs)
        self.print_to_log_file(f"kappa_mid {self.lrfs.kappa_mid:.3f}, kappa_high {self.lrfs.kappa_high:.3f}")
