"""CPU parallelism: torch's thread count, and processing several cases concurrently."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import joblib
import torch

MAX_WORKERS = 4  # Each worker holds one case in memory.


def limit_threads_to_cpu_quota() -> None:
    """Lower torch's thread count to a container's CPU quota, which torch does not read."""
    if (cpu_count := joblib.cpu_count()) < torch.get_num_threads():
        torch.set_num_threads(cpu_count)


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], max_workers: int = MAX_WORKERS
) -> Iterator[R]:
    """Yield `function(item)` in input order. Up to `max_workers` workers divide torch's intra-op threads."""
    limit_threads_to_cpu_quota()
    thread_count = torch.get_num_threads()
    if (worker_count := min(max_workers, thread_count, len(items))) < 2:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(worker_count)
    torch.set_num_threads(thread_count // worker_count)
    try:
        # `buffersize` bounds the results that are held in memory.
        yield from executor.map(function, items, buffersize=worker_count)
    finally:
        executor.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the pending items.
        torch.set_num_threads(thread_count)
