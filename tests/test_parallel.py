import threading

import pytest
import torch

import freqseg
from freqseg import parallel


@pytest.fixture
def four_cores(monkeypatch):
    thread_count = torch.get_num_threads()
    monkeypatch.setattr(parallel.joblib, "cpu_count", lambda: 4)
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


def test_load_limits_threads_to_the_cpu_quota(small_run, four_cores, monkeypatch):
    monkeypatch.setattr(parallel.joblib, "cpu_count", lambda: 1)
    freqseg.load(small_run, device="cpu")
    assert torch.get_num_threads() == 1


def test_workers_divide_the_threads_and_yield_in_order_with_a_bounded_buffer(four_cores):
    started_items, barrier = [], threading.Barrier(2, timeout=10)

    def process_item(item):
        started_items.append(item)
        if item < 2:
            barrier.wait()
        return item, torch.get_num_threads()

    for index, result in enumerate(parallel.map_in_threads(process_item, range(20), 2)):
        assert result == (index, 2)
        assert len(started_items) <= index + 3
    assert torch.get_num_threads() == 4


def test_thread_count_is_restored_after_an_error(four_cores):
    with pytest.raises(ZeroDivisionError):
        list(parallel.map_in_threads(lambda item: 1 / item, [1, 0, 2]))
    assert torch.get_num_threads() == 4
