from types import SimpleNamespace

import pytest

from freqseg.training import threads
from freqseg.training.threads import ThreadGovernor


@pytest.mark.parametrize(
    ("performance", "expected_range"),
    [
        ({4: (4, 40)}, (1, 1)),  # by thread count: the cores used, and steps per second
        ({4: (2, 1), 2: (2, 20)}, (0, 0.15)),
        ({4: (2, 30), 2: (2, 20)}, (0.85, 0.99)),
    ],
)
def test_governor_selects_the_faster_thread_count(monkeypatch, performance, expected_range):
    state = SimpleNamespace(now=1.0, cpu_time=0.0, threads=4)
    fake_time = SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: state.cpu_time)
    fake_torch = SimpleNamespace(
        get_num_threads=lambda: state.threads, set_num_threads=lambda count: setattr(state, "threads", count)
    )
    monkeypatch.setattr(threads, "time", fake_time)
    monkeypatch.setattr(threads, "torch", fake_torch)
    governor, step, max_threads_count = ThreadGovernor(0), 0, 0
    for _ in range(200):
        core_count, step_rate = performance[state.threads]
        state.now, state.cpu_time, step = state.now + 1, state.cpu_time + core_count, step + step_rate
        max_threads_count += state.threads == 4
        governor.update(step)
    assert expected_range[0] <= max_threads_count / 200 <= expected_range[1]
    governor.close()
    assert state.threads == 4
