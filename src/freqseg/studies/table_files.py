"""The results as Markdown, LaTeX, HTML and CSV."""

import re
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from freqseg import io
from freqseg.io.records import write_record
from freqseg.studies.results import RESULTS_FILE, Results
from freqseg.studies.tables import format_tables, list_remarks

TABLE_FILES = (RESULTS_FILE, "tables.md", "tables.tex", "tables.csv", "classes.csv", "cases.csv")

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a row's \\, LaTeX would parse a bracket or a star as its option.
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"\dag{}",
}


def write_table_files(results: Results, case_records: Sequence[Mapping[str, Any]], directory: Path) -> None:
    write_record(directory / RESULTS_FILE, results)
    for name, text in (("tables.md", _format_markdown(results)), ("tables.tex", _format_latex(results))):
        with io.write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    cell_records = list(_iterate_cell_records(results))
    io.write_csv(directory / "tables.csv", [record for record in cell_records if "class" not in record])
    io.write_csv(directory / "classes.csv", [record for record in cell_records if "class" in record])
    io.write_csv(directory / "cases.csv", case_records)


def format_html(results: Results) -> str:
    """Return an HTML fragment for a notebook."""

    def format_row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    blocks = [f"<h3>{escape(results.title)}</h3>", *(f"<p>{escape(r)}</p>" for r in list_remarks(results))]
    for table in format_tables(results):
        body = "".join(format_row("td", row) for row in table.rows)
        blocks.append(
            f"<h4>{escape(table.title)}</h4><table><thead>{format_row('th', table.header)}</thead>"
            f"<tbody>{body}</tbody></table><p><small>{escape(table.legend)}</small></p>"
        )
    # MathJax would typeset a name between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _format_markdown(results: Results) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", _collapse_whitespace(text))

    blocks = [f"# {escape_text(results.title)}"]
    if results.scale:
        blocks.append(f"Scale: {escape_text(results.scale)}.")
    for table in format_tables(results):
        lines = [f"| {' | '.join(map(escape_text, row))} |" for row in (table.header, *table.rows)]
        number_count = len(table.header) - table.text_column_count
        lines.insert(1, "|" + ":--|" * table.text_column_count + "--:|" * number_count)
        blocks += [f"## {escape_text(table.title)}", "\n".join(lines), escape_text(table.legend)]
    return "\n\n".join([*blocks, *map(escape_text, list_remarks(results))]) + "\n"


def _format_latex(results: Results) -> str:
    def escape_text(text: str) -> str:
        return _collapse_whitespace(text).translate(str.maketrans(_LATEX_ESCAPES))

    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {_collapse_whitespace(r)}" for r in list_remarks(results)),
    ]
    for table in format_tables(results):
        header, *body = (" & ".join(map(escape_text, row)) + r" \\" for row in (table.header, *table.rows))
        alignment = ("l" * table.text_column_count).ljust(len(table.header), "r")
        caption = escape_text(f"{table.title}. {table.legend}")
        lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
        lines += [*body, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _iterate_cell_records(results: Results) -> Iterator[dict[str, Any]]:
    for table in results.tables:
        units = {column.name: column.units for column in table.columns}
        for row in table.rows:
            for class_name, metric, column, cell in row.iterate_cells():
                record: dict[str, Any] = {"table": table.name, "group": row.group, "variant": row.variant}
                record |= {} if class_name is None else {"class": class_name}
                record |= {"metric": metric, "column": column}
                record |= cell.model_dump(exclude={"by_seed", "by_patient", "difference"})
                record |= {"seeds": len(cell.by_seed), "selected": row.selected, "baseline": row.baseline}
                record |= {"scale": table.scale, "units": units[column]}
                record |= row.cost.model_dump() if row.cost else {}
                if difference := cell.difference:
                    record["difference"] = difference.mean
                    record["low"], record["high"] = difference.interval or (None, None)
                    record["uncorrected_low"], record["uncorrected_high"] = difference.uncorrected or (
                        None,
                        None,
                    )
                    record |= difference.model_dump(include={"p_value", "uncorrected_p_value"})
                yield record
