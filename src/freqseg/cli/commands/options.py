"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default CUDA, where there is one.")]
Figures = Annotated[Path | None, Option(help="Also write each figure to this directory, as PNG.")]
Svg = Annotated[bool, Option("--svg", help="Write the figures as SVG instead.")]
