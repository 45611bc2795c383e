from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from freqseg.data.labels import LabelSpec
from freqseg.data.preprocess import Channel, Preprocessing
from freqseg.inference.card import METADATA_FILE, WEIGHTS_FILE, Decoding, ModelCard
from freqseg.inference.model import Model
from freqseg.inference.trust import MeanStd, TrainingSummary, VolumeRange
from freqseg.io.records import write_record
from freqseg.io.tensors import write_tensors
from freqseg.networks.spec import NetworkSpec


class ThresholdNetwork(torch.nn.Conv2d):
    """Assigns class 1 to the pixels whose first channel exceeds 100."""

    multiple = (1, 1)

    def __init__(self, in_channels=1):
        super().__init__(in_channels, 2, 1, bias=False)
        self.weight.data.zero_()[1, 0] = 10


def create_threshold_model(*, class_name="lesion", channel_names=(), min_area=50, single_part=()):
    channel_count = len(channel_names) or 1
    channel = Channel(method="ct", window=(0, 255), mean=100, spread=100, darkest=(0, 0), brightest=(0, 200))
    metadata = ModelCard(
        network=NetworkSpec(name="custom", dims=2, in_channels=channel_count, classes=2),
        preprocessing=Preprocessing(
            slice_axis=2,
            spacing=(1, 1),
            has_spacing=False,
            field_of_view=32,
            flatten_sigma=8,
            channels=(channel,) * channel_count,
        ),
        labels=LabelSpec((0, 1), ("background", class_name)),
        decoding=Decoding(window=(32, 32), overlap=0.25, mirror=False, single_part=single_part),
        channel_names=channel_names,
        training=TrainingSummary(
            pixel=1,
            traits={"view": MeanStd(mean=3.5, spread=1)},
            limit=3,
            sizes={1: VolumeRange(typical=100, low=min_area, high=400, presence="always")},
        ),
    )
    return Model(metadata, ThresholdNetwork(channel_count), torch.device("cpu"))


@pytest.fixture
def create_model():
    """A factory of 2-D models with exactly known masks, which need no training."""
    return create_threshold_model


@pytest.fixture
def model():
    return create_threshold_model()


@pytest.fixture
def save_model():
    def save(model, directory, is_finished=True):
        write_record(directory / METADATA_FILE, model.metadata)
        write_tensors(directory / WEIGHTS_FILE, model.network.state_dict(), {"finished": is_finished})
        return directory

    return save


@pytest.fixture
def write_scan():
    """Writes a 32×32 image with a bright square, and returns the square's mask."""

    def write(path, start=4, size=10):
        mask = np.zeros((32, 32), np.uint8)
        mask[start : start + size, 2 : 2 + size] = 1
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(200 * mask).save(path)
        return mask

    return write
