"""Spreadsheets, Arrow files, headers, and files that are larger than one example may be."""

import gzip
import io
import json
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from packing import PackingError
from packing.examples import json_records
from packing.examples.binary import LARGEST_EXAMPLE
from packing.examples.formats import ReadOptions, from_file
from packing.examples.reading import read_bytes, read_paste, read_path

ROWS = [{"question": 'Two\nlines, "quoted"', "answer": "1.50"}, {"question": '"Hi" she said', "answer": "é"}]
WANTED = read_paste(json.dumps(ROWS), ReadOptions())


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("write", ["feather", "stream"])
def test_arrow_and_feather(write):
    table, file = pa.Table.from_pylist(ROWS), io.BytesIO()
    if write == "feather":
        feather.write_feather(table, file)
    else:
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write(table)
    assert read_bytes(file.getvalue(), "a", ReadOptions()) == WANTED


def test_a_workbook_with_a_choice_of_sheet():
    cells = [["Questions", None, "March"], [], ["Question", "Answer", "Notes"], *(list(row.values()) for row in ROWS)]
    data = workbook(First=[["text"], [42]], Second=cells)
    first = read_bytes(data, "a.xlsx", ReadOptions())
    assert first == [{"text": "42"}] and "not 'Second'" in first.notes[0]
    assert read_bytes(data, "a.xlsx", ReadOptions(sheet="Second")) == WANTED
    with pytest.raises(PackingError, match=r"Unknown sheet 'Third'.*First, Second"):
        read_bytes(data, "a.xlsx", ReadOptions(sheet="Third"))


@pytest.mark.parametrize(
    "cover", [[], [["Author", "Date"], ["Me", "March"]], [["question", "answer"], ["Who?", None], [1]]]
)
def test_an_error_in_the_first_sheet_names_the_others(cover, tmp_path):
    data = workbook(Cover=cover, Data=[["text"], ["Hello"]])
    (tmp_path / "a.xlsx").write_bytes(data)
    options = ReadOptions({"text": "text"})
    for read in (lambda: read_bytes(data, "a.xlsx", options), lambda: read_path(tmp_path / "a.xlsx", None, options)):
        with pytest.raises(PackingError, match=r"and not 'Data'.*set sheet"):
            read()


def test_cells_pasted_from_a_spreadsheet():
    cells = '"Two\nlines, ""quoted"""\t1.50\n"Hi" she said\té\n'
    assert read_paste("Question\tAnswer\n" + cells, ReadOptions()) == WANTED
    assert read_paste(cells, ReadOptions(header_line=0)) == WANTED
    with pytest.raises(PackingError, match=r"'Frage', 'Antwort'.*header_line"):
        read_paste("Frage\tAntwort\nWer?\tIch.\n", ReadOptions())
    assert read_paste("\tIndented.\n\tProse.\n", ReadOptions()) == [{"text": "\tIndented."}, {"text": "\tProse."}]


@pytest.mark.parametrize(
    "title", ["Fragenkatalog;;Stand: März 2026", "Fragen;Antworten;Quellen", "Alle Fragen;Stand: heute."]
)
def test_a_title_that_holds_separators(title):
    examples = read_bytes(f"{title}\nquestion;answer\nWer?;Ich.\n".encode(), "a.csv", ReadOptions())
    assert examples == [{"prompt": "Wer?\n", "completion": "Ich."}] and "Skipped 1 line" in examples.notes[0]


def test_an_ambiguous_header_is_named_by_an_option():
    data = b"left,right\nquestion,answer\nWho?,Me.\n"
    with pytest.raises(PackingError, match=r"ambiguous.*header_line=2"):
        read_bytes(data, "a.csv", ReadOptions())
    assert len(read_bytes(data, "a.csv", ReadOptions(header_line=2))) == 1
    assert len(read_bytes(data, "a.csv", ReadOptions({"question": "left", "answer": "right"}, header_line=1))) == 2


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\x1a\ufeff"), min_size=1).filter(str.strip))
def test_utf8_is_never_taken_for_another_encoding(text):
    assert read_bytes(f"x{text}".encode(), "a.txt", ReadOptions(format="text")) == [{"text": f"x{text}"}]


MANY = [{"question": f"Why {number}?", "answer": number + 0.5, "id": float("nan")} for number in range(300)]


@pytest.mark.parametrize(
    "content",
    [
        MANY,
        [each | {"id": 1} for each in MANY],
        {"version": 2, "data": [each | {"id": 1} for each in MANY], "system": "S"},
    ],
    ids=["with NaN", "a list", "a list in an object"],
)
def test_a_streamed_list_reads_as_a_whole_one(content, monkeypatch):
    data = json.dumps(content, indent=1).encode()
    whole = read_bytes(data, "a.json", ReadOptions())
    monkeypatch.setattr(json_records, "LARGEST_EXAMPLE", 1000)
    assert read_bytes(data, "a.json", ReadOptions()) == whole and len(whole) == 300
    with pytest.raises(PackingError, match="broken JSON"):
        read_bytes(data[:-40], "a.json", ReadOptions())


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', 2),
        ("a.json", '{"text": "', 1),
        ("a.txt", "a\n", 2),
        ("a.csv", "text\n", 2),
    ],
)
def test_an_example_past_the_limit_is_refused_without_taking_its_memory(tmp_path, name, start, line):
    (path := tmp_path / name).write_bytes(start.encode() + b"x" * (8 * LARGEST_EXAMPLE))
    tracemalloc.start()
    try:
        with (
            path.open("rb") as file,
            pytest.raises(PackingError, match=f"Line {line}: the example has over 16,777,216"),
        ):
            list(from_file(file, name, ReadOptions()).items)
        assert tracemalloc.get_traced_memory()[1] < 4 * LARGEST_EXAMPLE
    finally:
        tracemalloc.stop()


def one_long_example(container, characters):
    text, file = "x" * characters, io.BytesIO()
    if container == "parquet":
        parquet.write_table(pa.table({"text": [text]}), file, compression="zstd", write_statistics=False)
    elif container == "arrow":
        feather.write_feather(pa.table({"text": [text]}), file, compression="zstd")
    elif container == "xlsx":
        (workbook := openpyxl.Workbook()).active.append(["MARK"])
        workbook.save(short := io.BytesIO())  # it would cut a long cell
        with zipfile.ZipFile(short) as parts, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as long:
            for name in parts.namelist():
                long.writestr(name, parts.read(name).replace(b"MARK", text.encode()))
    else:
        file.write(gzip.compress((text[:1023] + "\n").encode() * (characters // 1024 + 1), 1))
    return file.getvalue()


@pytest.mark.parametrize("container", ["parquet", "arrow", "xlsx", "txt.gz"])
@pytest.mark.parametrize("times", [1, 17])
def test_the_limit_on_one_example_holds_in_a_compressed_container(container, times):
    """A file that would unpack to 17 times the limit is refused without being unpacked."""
    content, arrow_before = one_long_example(container, times * LARGEST_EXAMPLE + 9), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        with pytest.raises(PackingError, match="over 16,777,216 characters") as refusal:
            read_bytes(content, f"a.{container}", ReadOptions(paragraphs=container == "txt.gz"))
        taken = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - arrow_before
    finally:
        tracemalloc.stop()
    assert taken < 12 * LARGEST_EXAMPLE, refusal
