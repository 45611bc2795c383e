"""Lowering the thread count while other processes use the CPU."""

import time

import torch

WINDOW_SECONDS = 1.5
TRIAL_INTERVAL_SECONDS = 20
MIN_CPU_UTILIZATION = 0.75  # cores per thread


class ThreadGovernor:
    """Selects the faster of two thread counts: the initial one, or the number of cores actually obtained.

    Threads that share a core spin at each barrier, which can slow training thirtyfold. The thread count
    changes rounding, so use this only with a budget in minutes, which is not reproducible anyway.
    """

    def __init__(self, step: int) -> None:
        self.max_threads = torch.get_num_threads()
        self.baseline_step_rate = self.next_trial_time = 0.0
        self.window_start = (time.monotonic(), time.process_time(), step)

    def update(self, step: int) -> None:
        now, cpu_time = time.monotonic(), time.process_time()
        start_time, start_cpu_time, start_step = self.window_start
        if (elapsed_seconds := now - start_time) < WINDOW_SECONDS:
            return
        self.window_start = (now, cpu_time, step)
        used_cores = (cpu_time - start_cpu_time) / elapsed_seconds
        step_rate = (step - start_step) / elapsed_seconds
        if torch.get_num_threads() < self.max_threads:
            if step_rate < self.baseline_step_rate or now > self.next_trial_time:
                torch.set_num_threads(self.max_threads)
        elif used_cores < MIN_CPU_UTILIZATION * self.max_threads and now > self.next_trial_time:
            self.baseline_step_rate, self.next_trial_time = step_rate, now + TRIAL_INTERVAL_SECONDS
            torch.set_num_threads(max(1, round(used_cores)))

    def close(self) -> None:
        torch.set_num_threads(self.max_threads)
