"""Timing that the benchmarks share."""

import random
import time
from collections.abc import Callable, Mapping

import torch


def time_interleaved(calls: Mapping[str, Callable[[], object]], round_count: int) -> dict[str, list[float]]:
    """Return each call's seconds in each round, after a warm-up. A shuffled order averages out drift."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    # On one CPU thread, measure process time, which excludes other processes.
    is_single_threaded = torch.get_num_threads() == 1 and not torch.cuda.is_initialized()
    clock = time.process_time if is_single_threaded else time.perf_counter
    generator = random.Random(0)
    for _ in range(round_count + 1):
        for name in generator.sample(list(calls), len(calls)):
            start = clock()
            calls[name]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(clock() - start)
    return {name: times[1:] for name, times in seconds.items()}
