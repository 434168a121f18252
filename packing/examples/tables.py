"""Binary tables: Parquet, Arrow and Feather give records, and a sheet of an Excel workbook gives lines of TSV."""

import csv
import io
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from ..errors import Message, PackingError, Remedy, brief, require_choice
from .decoding import require_within


def arrow_records(source: IO[bytes], start: bytes, limit: int | None) -> Iterator[tuple[str, Any]]:
    """`start` are the file's first bytes."""
    import pyarrow as pa
    from pyarrow import feather, parquet

    number = size = 0
    try:
        if start.startswith(b"PAR1"):
            file = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            require_within(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)), limit)
            batches = file.iter_batches(16 if limit else 256, use_threads=False)
        elif start.startswith(b"ARROW1"):
            file = pa.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        elif start.startswith(b"FEA1"):
            batches = feather.read_table(source).to_batches()
        else:
            batches = pa.ipc.open_stream(source)
        for batch in batches:
            require_within(size := size + batch.nbytes, limit)
            for record in (record for at in range(0, len(batch), 256) for record in batch[at : at + 256].to_pylist()):
                yield f"Row {(number := number + 1)}", record
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise PackingError(f"The file is damaged or cut short ({brief(error)}). Copy it again.") from error


def sheet_lines(file: IO[bytes], sheet: str | None, limit: int | None, notes: list[str]) -> Iterator[str]:
    """One for each row, so that a line's number is its row's. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        require_within(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), limit)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        names = [each.title for each in workbook.worksheets]
        require_choice("sheet", sheet or names[0], names)
        if sheet is None and len(names) > 1:
            others = f"Only the sheet {names[0]!r} was read, and not {', '.join(map(repr, names[1:])):.200}."
            notes.append(Message(others, Remedy("sheet", when="To read another")))
        (rows := workbook[sheet or names[0]]).reset_dimensions()  # some writers state them wrongly
        for row in rows.iter_rows(values_only=True):
            csv.writer(line := io.StringIO(), delimiter="\t").writerow(row)
            yield line.getvalue()
    except PackingError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own
        raise PackingError(f"This ZIP file is no Excel workbook, or is damaged ({brief(error)}). Unpack it.") from error
