"""Tables of scores for the terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from freqseg.metrics import Evaluation
from freqseg.metrics.display import TextTable, build_tables, format_caption, list_warnings


def print_evaluation(evaluation: Evaluation, console: Console) -> None:
    """Print the scores by case and by class, and then the warnings."""
    print_tables(build_tables(evaluation), console)
    console.print(Text(format_caption(evaluation)))
    for warning in list_warnings(evaluation):
        console.print(Text(warning, style="yellow"))


def print_tables(tables: Iterable[TextTable], console: Console) -> None:
    """`Text` keeps names from being markup."""
    for content in tables:
        table = Table(box=box.SIMPLE, collapse_padding=True)
        table.add_column(content.header[0], overflow="fold")
        for title in content.header[1:]:
            table.add_column("\n".join(title.replace(",", "").split()), justify="right", no_wrap=True)
        for row in content.rows:
            table.add_row(*map(Text, row))
        if content.footer:
            table.add_section()
            table.add_row(*content.footer, style="bold")
        console.print(table)
