"""The content of a page (sections of text, tables and figures), and its rendering to files."""

import re
import warnings
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure

from freqseg import io
from freqseg.data.cases import Dataset
from freqseg.errors import FreqsegError
from freqseg.io.redaction import DirectoryRedactor
from freqseg.reports.charts import use_chart_style
from freqseg.reports.rendering import create_environment

FIGURE_FORMATS = ("png", "svg")


@dataclass(frozen=True)
class Table:
    """The first `text_column_count` columns hold text, and the others numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    is_collapsed: bool = False
    legend: str = ""


@dataclass(frozen=True)
class CaptionedFigure:
    """`name` becomes the figure's file name."""

    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Section:
    """`legend` holds (colour, label) pairs for the figures, and `size` sets their width."""

    title: str
    text: str = ""
    figures: Sequence[CaptionedFigure] = ()
    tables: Sequence[Table] = ()
    legend: Sequence[tuple[str, str]] = ()
    size: Literal["small", "medium", "wide"] = "medium"
    tables_first: bool = False


@dataclass(frozen=True)
class Report:
    """One page.

    Attributes:
        facts: The headline values, by title.
        problems: Errors that the user must correct.
        notes: Caveats, and content that was omitted.
        datasets: Those whose files the problems and notes may name. The page omits their directories.
    """

    kind: str
    title: str
    facts: dict[str, str]
    sections: Sequence[Section] = field(repr=False)
    problems: Sequence[str] = ()
    notes: Sequence[str] = ()
    datasets: Sequence[Dataset] = field(default=(), repr=False)

    @property
    def figures(self) -> dict[str, Figure]:
        """The matplotlib figures, by names that are safe as file names."""
        figures: dict[str, Figure] = {}
        for captioned in (figure for section in self.sections for figure in section.figures):
            name = re.sub(r"\W+", "-", captioned.name.casefold()).strip("-")[:80]
            figures[f"{name}-{len(figures)}" if name in figures else name] = captioned.figure
        return figures

    def render_html(self) -> str:
        environment = create_environment()
        redactor = DirectoryRedactor(path for dataset in self.datasets for path in dataset.source_paths)
        environment.filters["redact"] = lambda texts: list(
            dict.fromkeys(map(redactor.remove_directories, texts))
        )
        return environment.get_template("page.html").render(report=self, encode_figure=_encode_data_url)

    def _repr_html_(self) -> str:
        """The frame keeps the page's style sheet from applying to the notebook."""
        # Without a base URL, a link to a section would load the notebook's own URL in the frame.
        page = escape(self.render_html().replace("<head>", '<head><base href="about:srcdoc">', 1))
        style = "width: 100%; height: 48rem; border: 0; resize: vertical"
        return f'<iframe sandbox title="{escape(self.title)}" style="{style}" srcdoc="{page}"></iframe>'

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page as one self-contained file."""
        validate_page_path(Path(path))
        with io.write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(self.render_html(), encoding="utf-8", errors="replace")

    def save_figures(self, folder: str | PathLike[str], format: str = "png") -> list[Path]:
        if format not in FIGURE_FORMATS:
            raise FreqsegError(f"format must be {' or '.join(FIGURE_FORMATS)}, got {format!r}.")
        figures = {Path(folder) / f"{name}.{format}": figure for name, figure in self.figures.items()}
        for path, figure in figures.items():
            with io.write_atomically(path) as temporary_path:
                temporary_path.write_bytes(_render_figure(figure, format, dpi=200))
        return list(figures)


def validate_page_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise FreqsegError(f"{path} is not the name of a page. End it in .html.")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _render_figure(figure: Figure, format: str, **options: Any) -> bytes:
    buffer = BytesIO()
    with use_chart_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser renders SVG text in its own fonts.
        figure.savefig(buffer, format=format, **options)
    return buffer.getvalue()


def _encode_data_url(figure: Figure) -> str:
    """Encode a figure with scans as JPEG, which keeps the page small, and a chart as SVG."""
    if any(axes.images for axes in figure.axes):
        subtype = "jpeg"
        content = _render_figure(figure, "jpeg", dpi=200, pil_kwargs={"quality": 85, "subsampling": 0})
    else:
        subtype, content = "svg+xml", _render_figure(figure, "svg", metadata={"Date": None})
    return f"data:image/{subtype};base64,{b64encode(content).decode()}"
