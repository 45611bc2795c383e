"""Runs each library in its own process, so that neither affects the other's caches or allocator."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    """Seconds for the whole process, and for the Python call after the imports."""

    command: float
    python: float


@dataclass(frozen=True)
class Runner:
    data_directory: Path
    cache_directory: Path  # Holds generated inputs and models.
    temporary_directory: Path
    device: str
    interpreters: Mapping[str, str]  # By library name.

    def create_output_path(self, suffix: str = "") -> Path:
        return Path(tempfile.mkdtemp(dir=self.temporary_directory), f"out{suffix}")

    def time_job(
        self, library: str, job: str, environment: Mapping[str, str] = {}, **arguments: object
    ) -> Timing:
        """Run `job` of `with_<library>.py`."""
        script = Path(__file__).with_name(f"with_{library}.py")
        command = [self.interpreters[library], script, job, json.dumps(arguments, default=str)]
        start = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
        if process.returncode:
            sys.exit(process.stderr)
        return Timing(time.perf_counter() - start, float(process.stdout.split()[-1]))

    def time_command(self, *arguments: object, until: str | None = None) -> float:
        """Return the seconds until a freqseg command exits, or prints a line that starts with `until`."""
        start = time.perf_counter()
        command = [self.interpreters["freqseg"], "-m", "freqseg", *map(str, arguments)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            lines = []
            for line in process.stdout:
                if until and line.startswith(until):
                    process.kill()
                    return time.perf_counter() - start
                lines.append(line)
        if process.returncode or until:
            sys.exit("".join(lines))
        return time.perf_counter() - start
