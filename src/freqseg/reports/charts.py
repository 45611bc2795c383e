"""The style of all charts: a single panel that remains legible at the width of a phone."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from math import ceil
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

# Okabe and Ito's palette, which is distinguishable under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c6d31")
GREY = "#667085"
WIDTH = 4.6  # Inches.

_STYLE: Any = {
    "text.parse_math": False,  # A $ in a user's name is literal.
    "svg.fonttype": "none",
    "svg.hashsalt": "freqseg",
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLOURS),
    "grid.color": "#e9ecf0",
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "legend.borderaxespad": 0.2,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.6,
}


def use_chart_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


@contextmanager
def create_chart(
    x_label: str, y_label: str, *, log_axes: str = "", height: float = 3.2
) -> Iterator[tuple[Figure, Axes]]:
    """Yield a figure and its axes. `log_axes` is "x", "y" or "xy". Labelled lines get a legend."""
    with use_chart_style():
        figure = Figure((WIDTH, height))
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        axes.set(**{f"{name}scale": "log" for name in log_axes})
        yield figure, axes
        for name in log_axes:
            _set_decimal_log_ticks(axes.xaxis if name == "x" else axes.yaxis)
        # `legend()` without arguments would drop names that start with an underscore.
        lines = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
        names = [shorten_label(str(line.get_label())) for line in lines]
        column_count = 3 if max(map(len, names), default=0) < 15 else 2
        if lines:
            axes.legend(lines, names, ncols=column_count, loc="lower left", bbox_to_anchor=(-0.02, 1))
        # Fixed margins, because a layout engine renders the figure twice.
        top = 1 - (0.12 + 0.19 * ceil(len(lines) / column_count)) / height
        figure.subplots_adjust(0.16 if y_label else 0.04, 0.5 / height, 0.96, top)


def shorten_label(name: str, max_length: int = 22) -> str:
    """Truncate a user's text to `max_length`, and replace the characters that SVG forbids."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= max_length else f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"


def assign_colours(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(names, cycle(COLOURS)))


def _set_decimal_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 200 * low else (1, 2, 5), numticks=12))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
