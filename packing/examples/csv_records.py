"""CSV and its relatives -> records. Most of the work is to tell a header from a title, a data row or prose."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..errors import PackingError, Remedy
from .columns import field_name, tidy
from .limits import LARGEST_EXAMPLE, oversized
from .recognising import find_schema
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


def find_header(lines: list[str], separators: str, columns: Mapping[str, str] | None, is_table: bool) -> Header | None:
    """The first line that names the columns of a known schema. `is_table` is false if the lines may be prose."""
    for line in range(1, min(len(lines), _HEADER_WITHIN) + 1):
        for separator in separators:
            header = Header.at(lines, line, separator)
            fields = [field_name(cell, columns) for cell in header.cells]
            if not find_schema(fields, columns):
                continue
            several_fields = sum(field in FIELDS for field in fields) > 1
            if _is_data_row(header, lines, several_fields):
                continue
            if is_table or not _is_prose(header, lines, several_fields):
                return header
    return None


def line_that_names_fields(lines: list[str], separator: str) -> int | None:
    headers = (Header.at(lines, line, separator) for line in range(1, min(len(lines), _HEADER_WITHIN) + 1))
    return next(
        (each.line for each in headers if len(each.cells) > 1 and find_schema(map(field_name, each.cells))), None
    )


def likeliest_header(lines: list[str], separators: str) -> Header:
    """For a table whose column names are unknown: the first line that is as wide as most lines."""
    numbers = [number for number, line in enumerate(lines[:_HEADER_WITHIN], 1) if line.strip()] or [len(lines)]
    best, best_score = Header.at(lines, numbers[0], separators[0]), 0
    for separator in separators:
        candidates = [Header.at(lines, number, separator) for number in numbers]
        widths = Counter(len(each.cells) for each in candidates if len(each.cells) > 1)
        for width, score in widths.most_common(1):
            if score > best_score:
                best, best_score = next(each for each in candidates if len(each.cells) >= width), score
    return best


def stated_header(lines: list[str], separators: str, line: int, columns: Mapping[str, str] | None) -> Header:
    """With line 0 there is none. The columns are then "column 1" and so on, or two are a question and its answer."""
    if line > len(lines):
        raise PackingError(
            f"The header cannot be on line {line:,}: there are only {len(lines):,}.", Remedy("header_line")
        )
    rows = {each: next(csv.reader(lines[max(line - 1, 0) :], delimiter=each)) for each in separators}
    header = Header.at(lines, line or 1, max(rows, key=lambda each: len(rows[each])))
    width = len(rows[header.separator])
    unnamed = ["question", "answer"] if width == 2 and not columns else [""] * width
    return header if line else replace(header, line=0, cells=unnamed)


def are_cells(lines: list[str]) -> bool:
    """Whether they are as a spreadsheet gives them: several rows, each with as many cells, between tabs."""
    rows = [row for row in csv.reader((line[:10_000] for line in lines[:_ROWS_TRIED]), delimiter="\t") if any(row)]
    return len(rows) > 1 and len({len(row) for row in rows}) == 1 and all(any(row[:-1]) for row in rows)


def lines_above(header: Header, lines: list[str]) -> list[Header]:
    """The lines above the header that are not blank, split as it is."""
    above = (Header.at(lines, number, header.separator) for number in range(1, header.line))
    return [line for line in above if line.cells]


def _is_data_row(header: Header, lines: list[str], several_fields: bool) -> bool:
    """A line is a data row, even if a cell of it says "text", when the table has begun above it."""
    above = lines_above(header, lines)
    if not above:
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
    is_first = not lines_above(header, lines)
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


def csv_records(
    lines: Iterable[str], header: Header, notes: list[str], is_sheet: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    """`lines` are those below the header. A sheet's rows may stop early, and its cells may start with a bare quote."""
    names = header.names
    if len(set(names)) < len(names):
        raise PackingError(f"Line {header.line}: two columns have the same name. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_EXAMPLE))
    is_sheet, row_start = is_sheet and header.separator == "\t", 1
    lines = (_BARE_QUOTE.sub(_quoted, text) if is_sheet and n == row_start else text for n, text in enumerate(lines, 1))
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    repeats = []
    while True:
        row_start = reader.line_num + 1
        place = f"Line {header.line + row_start}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise oversized(place) from None
            raise PackingError(
                f'{place}: broken quoting ({error}). Put the cell in double quotes, and write "" for a quote in it.'
            ) from None
        if cells is None:
            break
        if not any(cell.strip() for cell in cells):
            continue
        cells += [""] * (len(names) - len(cells)) * is_sheet
        if not header.fits(cells):
            raise PackingError(
                f"{place}: {len(cells)} cells under a header of {len(names)}. Give each row every cell, and put double "
                f"quotes around one that holds {header.separator!r} or a line break.",
                Remedy("format", "text", "If this is plain text"),
            )
        if len(names) > 1 and cells[: len(names)] == header.cells:  # as where two files were joined
            repeats.append(place.lower())
        else:
            yield place, dict(zip(names, cells, strict=False))
    if repeats:
        notes.append(f"Skipped the header where it stands again: {', '.join(repeats):.100}.")
