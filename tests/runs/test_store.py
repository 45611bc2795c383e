import tracemalloc

import numpy as np
import torch

from freqseg.data.sampling import Sampler
from freqseg.data.store import PreparedCase, memory_map_cases


def test_mapped_cases_equal_their_inputs_and_landmarks_lie_in_their_class(tmp_path):
    generator = torch.Generator().manual_seed(0)
    labels = [3 * torch.randint(5, (3, 5, 7), generator=generator).byte(), torch.zeros(1, 3, 3).byte()]
    labels[0][1] = 255
    images = [torch.randn(2, *label.shape, generator=generator) for label in labels]
    with memory_map_cases(
        map(PreparedCase.from_tensors, "ab", images, labels, strict=True), tmp_path
    ) as cases:
        torch.testing.assert_close([case.image for case in cases], [image.half() for image in images])
        torch.testing.assert_close([case.label for case in cases], labels)
        assert [case.classes.tolist() for case in cases] == [[3, 6, 9, 12], []]
        assert [case.labelled_slices.tolist() for case in cases] == [[0, 2], []]
        assert (labels[0].numpy().ravel()[cases[0].landmarks] == cases[0].classes[:, None]).all()
    assert not list(tmp_path.iterdir())


def test_landmarks_of_many_classes_stay_out_of_memory(tmp_path):
    label = torch.arange(200).byte().view(1, 10, 20)
    cases = (PreparedCase.from_tensors(str(index), label[None], label) for index in range(20))
    tracemalloc.start()
    try:
        with memory_map_cases(cases, tmp_path) as mapped_cases:
            sampler = Sampler(mapped_cases, (1, 4, 4), foreground=1)
            sampler.sample_crops(np.random.default_rng(0), 1, np.array([0, 2, 2]))
            allocated_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert allocated_bytes < sum(case.landmarks.nbytes for case in mapped_cases) / 10


def test_store_indexes_regions_and_keeps_unlabelled_values(tmp_path):
    label = torch.tensor([[[0, 1, 2, 2]]], dtype=torch.uint8)
    case = PreparedCase.from_tensors("a", label[None], label, [(3,), (1, 2), (2,)], (7,))
    with memory_map_cases([case], tmp_path) as (mapped,):
        assert (mapped.classes.tolist(), mapped.unlabelled_values) == ([2, 3], (7,))
        assert [set(row.tolist()) for row in mapped.landmarks] == [{1, 2, 3}, {2, 3}]
