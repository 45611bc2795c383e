"""A manifest: a CSV file that lists cases, as a spreadsheet or a person saves it."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Literal
from unicodedata import normalize

from freqseg.errors import FreqsegError
from freqseg.io.files import read_text, unescape_surrogates
from freqseg.io.formats import get_extension
from freqseg.io.names import has_label_word, normalize_name

type SplitName = Literal["train", "val", "test"]

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")

_DELIMITERS = ",;\t|"
_MAX_HEADER_INDEX = 50
_PATH = r"(?:paths?|files?|filename|filepath)?"
_ID = r"(?:id|uid|no|nr|num|number|code|key|identifier)"
_PERSON = r"(?:patient|patienten|subject|participant|person|individual|volunteer)s?"

# For each role, the patterns of its normalised headings. The first pattern that matches a column wins.
_HEADINGS = {
    "image": (rf"(?:image|img|scan)s?{_PATH}\d*", r"paths?|files?|filenames?|filepaths?"),
    "label": (rf"(?:label|mask|seg|segmentation|annotation|gt|groundtruth)s?{_PATH}\d*",),
    "patient": (
        rf"(?:patient|subject)s?{_ID}",
        r"(?:patient|subject)s?",
        rf"(?:anon|anonymi[sz]ed|pseudo)?(?:{_PERSON}|pat|pt|subj|sub|animal|donor){_ID}?|id{_PERSON}",
        rf"pid|ptid|(?:patient)?mrn|medicalrecord{_ID}|nhs{_ID}|pseudonym",
        rf"(?:{_PERSON}|pat|pt|subj)name",
    ),
    "site": (
        rf"(?:site|hospital|cent(?:er|re))s?(?:{_ID}|name)?",
        rf"(?:institution|clinic)s?(?:{_ID}|name)?",
    ),
    "split": (r"(?:data|dataset|train(?:val|valid)?(?:test)?)?(?:split|partition)s?(?:name)?",),
    # Not a patient, but cases that share one belong to the same patient.
    "specimen": (
        rf"(?:slide|wsi|specimen|video|case)(?:{_ID}|name)?|accession{_ID}?"
        rf"|(?:exam|lesion|volume|(?:study|series)(?:instance)?){_ID}",
    ),
}
_SPLIT_PATTERNS: dict[SplitName, str] = {
    "train": r"tr|trn|train(?:ing)?(?:set|data)?",
    "val": r"val|valid|dev|(?:validation|validate|tuning|tune)(?:set|data)?",
    "test": r"ts|(?:external|internal)?test(?:ing)?(?:set|data)?|holdout|heldout",
}
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n"), False),
}
_MISSING_VALUES = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"}


@dataclass(frozen=True)
class ManifestRow:
    """One case, with its paths resolved.

    Attributes:
        patient: The normalised patient ID, or empty if the manifest has no such column.
        specimen: The normalised ID of the slide, video or examination, if several rows share one.
        empty_columns: The roles, such as "patient", whose column exists and whose cell is empty.
    """

    line_number: int
    images: tuple[Path, ...]
    label: Path | None
    patient: str
    specimen: str
    site: str | None
    split: SplitName | None
    empty_columns: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    """`label_headings` lists every column of label files; the rows hold the first."""

    rows: list[ManifestRow]
    label_headings: list[str]
    unused_headings: list[str]


@dataclass(frozen=True, eq=False)
class _Column:
    heading: str
    cells: list[str]

    @property
    def values(self) -> list[str]:
        return [cell for cell in self.cells if not _is_missing(cell)]


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in MANIFEST_SUFFIXES and path.is_file()


def resolve_listed_path(listing: Path, text: str) -> Path:
    """Resolve a path in a manifest or a dataset.json, possibly written on Windows, against that file."""
    return listing.parent / unescape_surrogates(text).replace("\\", "/")


def normalize_identifier(cell: str) -> str:
    """Return one key for every way to type an ID: `007`, `7` and `7.0`; `P-07` and `p 7`."""
    text = re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", normalize("NFKC", cell).casefold().strip())
    if re.fullmatch(r"\d{1,3}([,.' ])\d{3}(?:\1\d{3})*", text):  # Thousands separators.
        text = re.sub(r"\D", "", text)
    key = "-".join(token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", text))
    return re.sub(r"(?<!\d)-|-(?!\d)", "", key) or text


def read_manifest(path: Path) -> Manifest:
    """Read the rows below the header. Numbered image columns (`image_1`, `image_2`) are channels."""
    line_numbers, columns = _read_columns(path)
    images = _select_image_columns(path, columns)
    labels = _select_label_columns([column for column in columns if column not in images])
    # An optional column of a template may be left unfilled.
    optional = [column for column in columns if column.values and column not in (*images, *labels)]
    if not _match_columns(optional, "split"):
        optional = list(map(_convert_flag_column, optional))
    patient, site, split = (_select_column(path, optional, role) for role in ("patient", "site", "split"))
    if site and not patient and re.fullmatch("hospital(?:no|nr|num|number)", normalize_name(site.heading)):
        raise FreqsegError(
            f"The column {site.heading} of {path} may identify patients or hospitals. "
            "Rename it to patient or to site."
        )
    split = split or _find_split_column(path, [column for column in optional if column is not site])
    specimen = None if patient else _find_specimen_column(optional)
    label = labels[0] if labels else None
    required = {"label": label, "patient": patient, "site": site}
    if split and "train" in map(_parse_split, split.values):  # Otherwise an empty cell means "train".
        required["split"] = split

    rows = []
    site_spellings: dict[str, str] = {}
    for index, line_number in enumerate(line_numbers):
        location = f"{path}, line {line_number}"
        label_cell, patient_cell, specimen_cell, site_cell, split_cell = (
            "" if column is None or _is_missing(column.cells[index]) else column.cells[index]
            for column in (label, patient, specimen, site, split)
        )
        _validate_cells(location, patient_cell, split_cell)
        empty = [role for role, column in required.items() if column and _is_missing(column.cells[index])]
        rows.append(
            ManifestRow(
                line_number,
                tuple(resolve_listed_path(path, column.cells[index]) for column in images),
                resolve_listed_path(path, label_cell) if label_cell else None,
                normalize_identifier(patient_cell),
                normalize_identifier(specimen_cell),
                site_spellings.setdefault(normalize_identifier(site_cell), normalize("NFC", site_cell))
                or None,
                _parse_split(split_cell),
                tuple(empty if all(column.cells[index] for column in images) else ["image", *empty]),
            )
        )
    unused = [column for column in optional if column not in (patient, specimen, site, split)]
    return Manifest(rows, [c.heading for c in labels], [c.heading or "(no heading)" for c in unused])


def _is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING_VALUES


def _parse_split(cell: str) -> SplitName | None:
    key = normalize_name(cell)
    return next((name for name, pattern in _SPLIT_PATTERNS.items() if re.fullmatch(pattern, key)), None)


def _validate_cells(location: str, patient: str, split: str) -> None:
    if re.fullmatch(r"\d(?:[.,]\d+)?[eE]\+\d+", patient):
        raise FreqsegError(
            f"{location}: the patient ID is in scientific notation, so it may have lost digits. "
            "Format the column as text, and enter the IDs again."
        )
    if split and not _parse_split(split):
        raise FreqsegError(f"{location}: the split must be train, val or test, got {split!r}.")


def _parse_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not blank."""
    reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _find_roles(headings: Sequence[str]) -> set[str]:
    keys = [normalize_name(heading) for heading in headings]
    return {role for role, forms in _HEADINGS.items() if any(re.fullmatch("|".join(forms), k) for k in keys)}


def _read_columns(path: Path) -> tuple[list[int], list[_Column]]:
    """Return the line number of each data row, and the columns."""
    text = read_text(path)
    try:
        tables = [list(_parse_rows(text, delimiter)) for delimiter in _DELIMITERS]
    except csv.Error as error:
        raise FreqsegError(f"{path} is not a readable CSV: {error}. Save it again as CSV.") from error
    # The header is the row with the most known headings. That skips title rows and selects the delimiter.
    candidates = [
        (len(roles), table[index:])
        for table in tables
        for index, (_, cells) in enumerate(table[:_MAX_HEADER_INDEX])
        if "image" in (roles := _find_roles(cells))
    ]
    if not candidates:
        raise FreqsegError(
            f"{path} has no column named image. Start it with the line: image,label,patient,site,split "
            "(the last three are optional)."
        )
    (_, header), *body = max(candidates, key=lambda candidate: candidate[0])[1]
    rows = {}
    for line_number, cells in body:
        if any(cells[len(header) :]):
            raise FreqsegError(
                f"{path}, line {line_number}, has more cells than the header. "
                "Put text that contains the delimiter in quotes."
            )
        cells = (cells + [""] * len(header))[: len(header)]
        if cells != header:  # Concatenated files repeat the header.
            rows[line_number] = cells
    return list(rows), [_Column(name, [row[i] for row in rows.values()]) for i, name in enumerate(header)]


def _match_columns(columns: Sequence[_Column], role: str) -> list[_Column]:
    matches = ([c for c in columns if re.fullmatch(p, normalize_name(c.heading))] for p in _HEADINGS[role])
    return next(filter(None, matches), [])


def _create_duplicate_error(path: Path, role: str, columns: Sequence[_Column]) -> FreqsegError:
    headings = ", ".join(column.heading for column in columns)
    return FreqsegError(f"{path} has several {role} columns: {headings}. Keep one.")


def _select_column(path: Path, columns: Sequence[_Column], role: str) -> _Column | None:
    matches = _match_columns(columns, role)
    if len(matches) > 1:
        raise _create_duplicate_error(path, role, matches)
    return matches[0] if matches else None


def _select_image_columns(path: Path, columns: Sequence[_Column]) -> list[_Column]:
    matches = _match_columns(columns, "image")
    by_number = {int(re.sub(r"\D", "", column.heading) or -1): column for column in matches}
    if len(by_number) < len(matches):
        raise _create_duplicate_error(path, "image", matches)
    return [by_number[number] for number in sorted(by_number)]


def _select_label_columns(columns: Sequence[_Column]) -> list[_Column]:
    """Return the columns of label files. A `label` column beside `mask` may hold a diagnosis instead."""
    matches = _match_columns(columns, "label")
    candidates = [column for column in columns if column in matches or has_label_word(column.heading)]
    with_paths = [c for c in candidates if any(get_extension(Path(cell)) for cell in c.values)]
    return with_paths or [column for column in matches if column.values] or matches[:1]


def _convert_flag_column(column: _Column) -> _Column:
    """Return a yes-or-no column such as `is_test` with split names as its cells, and any other unchanged."""
    split = _parse_split(normalize_name(column.heading).removeprefix("is"))
    flags = [_FLAGS.get(cell.casefold() or "0") for cell in column.cells]
    if split != "test" or None in flags:
        return column
    return _Column(column.heading, ["test" if flag else "train" for flag in flags])


def _find_split_column(path: Path, columns: Sequence[_Column]) -> _Column | None:
    """Recognise the split by its cells, since headings such as `set` and `phase` have other meanings too."""
    matches = []
    for column in columns:
        splits = {_parse_split(cell) for cell in column.values}
        is_usual_heading = normalize_name(column.heading) in ("set", "subset", "dataset", "usage", "fold")
        # "valid" or "TR" alone could be a quality flag or a rater's initials.
        has_full_name = any(re.search("train|test|validation", cell, re.IGNORECASE) for cell in column.values)
        if (None not in splits and (has_full_name or is_usual_heading)) or splits >= {"train", "test"}:
            matches.append(column)
    if len(matches) > 1:
        raise _create_duplicate_error(path, "split", matches)
    return matches[0] if matches else None


def _find_specimen_column(columns: Sequence[_Column]) -> _Column | None:
    """Return the column with the largest groups. A column of unique IDs carries no grouping."""
    counts = {c: len(set(map(normalize_identifier, c.values))) for c in _match_columns(columns, "specimen")}
    return min((c for c in counts if 1 < counts[c] < len(c.values)), key=counts.__getitem__, default=None)
