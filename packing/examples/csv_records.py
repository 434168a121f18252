"""CSV and its relatives -> records. Most of the work is to tell a header from a title, a data row or prose."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..core.errors import Message, PackingError, Remedy, count
from .binary import LARGEST_EXAMPLE, oversized
from .columns import UnknownColumns, field_name, tidy
from .recognising import find_schema, unknown_columns
from .schemas import FIELDS

SEPARATORS = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_HEADER_WITHIN = 30  # lines; above the header there may be a title, notes and blank rows
_ROWS_TRIED = 20
_COLUMN_NAME = re.compile(r"\s*(\S+( \S+){0,3})?(?<![.!?:])\s*")  # up to four words, and not a sentence

# A properly quoted cell, which may run on to the next line; or in group 1, a cell that only starts with a quote.
_BARE_QUOTE = re.compile(r'(?<![^\t])(?:"(?:[^"]|"")*+(?:"(?![^\t\r\n])|\Z)|("[^\t\r\n]*))')


@dataclass(frozen=True)
class Header:
    line: int  # from 1
    separator: str
    cells: list[str]
    spaced: bool  # typed as "a, b, c"

    @classmethod
    def at(cls, lines: list[str], line: int, separator: str) -> "Header":
        text = lines[line - 1][:10_000].rstrip("\r\n")
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        while cells and not cells[-1].strip():
            cells.pop()
        return cls(line, separator, cells, 0 < text.count(separator) == text.count(separator + " "))

    @property
    def names(self) -> list[str]:
        return [cell if cell.strip() else f"column {number}" for number, cell in enumerate(self.cells, 1)]

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has a cell for each column, and nothing beyond them."""
        return len(cells) >= len(self.cells) and not any(cell.strip() for cell in cells[len(self.cells) :])

    def above(self, lines: list[str]) -> list["Header"]:
        """The lines above it that are not blank, split as it is."""
        return [each for number in range(1, self.line) if (each := Header.at(lines, number, self.separator)).cells]

    def notes(self, lines: list[str]) -> list[str]:
        skipped = [lines[each.line - 1].strip() for each in self.above(lines)]
        what = f"Skipped {count(len(skipped), 'line')} above the header on line {self.line}"
        return [f"{what}: {skipped[0]!r:.80}."] if skipped else []


def header_of(lines: list[str], kind: str, columns: Mapping[str, str] | None, line: int | None) -> Header | None:
    """None for plain text. `kind` is the stated format, the file's extension or "paste", and `line` is stated too."""
    try:
        are_cells = kind == "paste" and _are_cells(lines)
        separators = "\t" if kind == "xlsx" else "\t,;|" if kind == "tsv" or are_cells else ",\t;|"
        if line is not None:
            return _stated_header(lines, separators, line, columns)
        is_table = kind in ("csv", "tsv", "xlsx") or bool(columns) or are_cells
        if (header := find_header(lines, separators, columns, is_table)) or not is_table:
            return header
        header = _likeliest_header(lines, separators)
    except csv.Error as error:
        raise PackingError(f"The first lines cannot be read as a table ({error}).", Remedy("format")) from None
    remedies = [Remedy("header_line", when="If the header is on another line, or on none (0)")]
    for other in _candidates(lines, header.separator):
        if not columns and len(other.cells) > 1 and find_schema(map(field_name, other.cells)):
            when = f"The header is ambiguous, as line {other.line} names fields. If it is that"
            remedies = [Remedy("header_line", other.line, when)]
            break
    remedies += [Remedy("format", "text", "If this is plain text")] * (kind == "paste")
    message = Message(unknown_columns(header.names, columns), *remedies)
    raise UnknownColumns(message.at(f"Line {header.line}"), header.names)


def _candidates(lines: list[str], separators: str) -> Iterator[Header]:
    return (Header.at(lines, line, each) for line in range(1, len(lines[:_HEADER_WITHIN]) + 1) for each in separators)


def find_header(lines: list[str], separators: str, columns: Mapping[str, str] | None, is_table: bool) -> Header | None:
    """The first line that names the columns of a known schema. `is_table` is false if the lines may be prose."""
    for header in _candidates(lines, separators):
        fields = [field_name(cell, columns) for cell in header.cells]
        several_fields = sum(field in FIELDS for field in fields) > 1
        may_be_it = find_schema(fields, columns) and not _is_data_row(header, lines, several_fields)
        if may_be_it and (is_table or not _is_prose(header, lines, several_fields)):
            return header
    return None


def _likeliest_header(lines: list[str], separators: str) -> Header:
    """For a table whose column names are unknown: the first line that is as wide as most lines."""
    candidates = [each for separator in separators for each in _candidates(lines, separator)]
    shapes = Counter((each.separator, len(each.cells)) for each in candidates if len(each.cells) > 1)
    separator, width = max(shapes, key=shapes.__getitem__, default=(separators[0], 1))
    return next(
        (each for each in candidates if each.separator == separator and len(each.cells) >= width), candidates[0]
    )


def _stated_header(lines: list[str], separators: str, line: int, columns: Mapping[str, str] | None) -> Header:
    """With line 0 there is none. The columns are then "column 1" and so on, or two are a question and its answer."""
    if line > len(lines):
        raise PackingError(f"The header cannot be on line {line:,} of {len(lines):,}.", Remedy("header_line"))
    widths = {each: len(next(csv.reader(lines[max(line - 1, 0) :], delimiter=each))) for each in separators}
    header = Header.at(lines, line or 1, separator := max(widths, key=widths.__getitem__))
    unnamed = ["question", "answer"] if widths[separator] == 2 and not columns else [""] * widths[separator]
    return header if line else replace(header, line=0, cells=unnamed)


def _are_cells(lines: list[str]) -> bool:
    """Whether they are as a spreadsheet gives them: several rows, each with as many cells, between tabs."""
    rows = [row for row in csv.reader((line[:10_000] for line in lines[:_ROWS_TRIED]), delimiter="\t") if any(row)]
    return len(rows) > 1 and len({len(row) for row in rows}) == 1 and all(any(row[:-1]) for row in rows)


def _is_data_row(header: Header, lines: list[str], several_fields: bool) -> bool:
    """A line is a data row, even if a cell of it says "text", when the table has begun above it."""
    if not (above := header.above(lines)):
        return False
    after_blank_line = above[-1].line < header.line - 1
    if len(header.cells) == 1:
        under_title = len(above) == 1 and " " in above[0].cells[0].strip()
        return tidy(header.cells[0]) == "text" and not (after_blank_line or under_title)
    # A title can have a comma in it too, but then with a space after it.
    as_wide = [line for line in above if len(line.cells) >= len(header.cells) and line.spaced <= header.spaced]
    has_begun = any(not several_fields or _could_be_a_header(line, len(header.cells)) for line in as_wide)
    return has_begun and not (after_blank_line and several_fields)


def _could_be_a_header(line: Header, width: int) -> bool:
    """Only its first column may lack a name, as pandas writes its index."""
    return len(line.cells) == width and all(line.cells[1:]) and all(map(_COLUMN_NAME.fullmatch, line.cells))


def _is_prose(header: Header, lines: list[str], several_fields: bool) -> bool:
    """Prose can hold "input, output". A header has only short names, and rows of its width below it."""
    if len(header.cells) < 2 or not all(_COLUMN_NAME.fullmatch(cell) for cell in header.cells):
        return True
    is_first = not header.above(lines)
    if not several_fields and (header.spaced or not is_first or any(" " in cell for cell in header.cells)):
        return True
    if is_first and not header.spaced:
        return False  # nobody writes prose as "prompt,completion"
    if not is_first and header.spaced and any(field_name(cell) not in FIELDS for cell in header.cells):
        return True
    try:
        below = csv.reader(lines[header.line :], delimiter=header.separator, skipinitialspace=header.spaced)
        fitting = [header.fits(cells) for cells in below if any(cells)][:_ROWS_TRIED]
    except csv.Error:
        return True
    needed = len(fitting) / 2 if is_first else len(fitting)
    return not fitting or sum(fitting) < needed


def _quoted(cell: re.Match[str]) -> str:
    return '"' + cell[1].replace('"', '""') + '"' if cell[1] else cell[0]


def csv_records(lines: Iterable[str], header: Header, notes: list[str], is_sheet: bool) -> Iterator[tuple[str, dict]]:
    """`lines` are those below the header. A sheet's rows may stop early, and its cells may start with a bare quote."""
    if len(set(names := header.names)) < len(names):
        raise PackingError(f"Line {header.line}: two columns have the same name. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_EXAMPLE))
    is_sheet, row_start, repeats = is_sheet and header.separator == "\t", 1, []

    def lines_of_rows() -> Iterator[str]:
        size = 0  # of the row so far, whose cells may have many lines
        for number, text in enumerate(lines, 1):
            size = len(text) + (0 if number == row_start else size)
            if size > LARGEST_EXAMPLE:
                raise oversized(f"Line {header.line + row_start}")
            yield _BARE_QUOTE.sub(_quoted, text) if is_sheet and number == row_start else text

    reader = csv.reader(lines_of_rows(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    try:
        for cells in reader:
            place, row_start = f"Line {header.line + row_start}", reader.line_num + 1
            cells += [""] * (len(names) - len(cells)) * is_sheet
            if not any(cell.strip() for cell in cells):
                continue
            if not header.fits(cells):
                raise PackingError(
                    f"{place}: {len(cells)} cells under a header of {len(names)}. Give each row every cell, and put "
                    f"double quotes around one that holds {header.separator!r} or a line break.",
                    Remedy("format", "text", "If this is plain text"),
                )
            if len(names) > 1 and cells[: len(names)] == header.cells:  # as where two files were joined
                repeats.append(place.lower())
            else:
                yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        place, fix = f"Line {header.line + row_start}", 'Put the cell in double quotes, and write "" for a quote in it.'
        broken = PackingError(f"{place}: broken quoting ({error}). {fix}")
        raise oversized(place) if "field limit" in str(error) else broken from None
    if repeats:
        notes.append(f"Skipped the header where it stands again: {', '.join(repeats):.100}.")
