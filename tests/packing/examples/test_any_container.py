"""A record gives the same tokens and labels in whatever container it comes."""

import csv
import datetime
import gzip
import json
import random

import datasets
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import packing
from packing import PackingError
from packing.examples import json_records

pytestmark = pytest.mark.filterwarnings("ignore::packing.PackingWarning")
CELLS = [
    "007",
    "3.50",
    "None",
    "NA",
    "null",
    "2024-05-01",
    "1e3",
    "true",
    "a, b",
    'say "hi"',
    "two\nlines",
    "Oslo 日本",
]
TOOLS = {
    "weather": {"city": "Oslo"},
    "timer": {"minutes": 5},
    "mail": {"to": {"name": "Ann"}},
    "ring": {"to": {"n": 1}},
}


def draw(seed):
    """Records of one schema, some of which lack what others have."""
    choose = random.Random(seed)

    def cell():
        return choose.choice(CELLS)

    def conversation():
        name = choose.choice(list(TOOLS))
        call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": TOOLS[name]}}]}
        turns = [call, {"role": "tool", "content": cell()}] * choose.randint(0, 1)
        answer = {"role": "assistant", "content": cell()} | choose.choice([{}, {"reasoning_content": cell()}])
        return {"messages": [{"role": "user", "content": cell()}, *turns, answer]}

    def tokenised():
        ids = [choose.randint(5, 99) for _ in range(4)]
        return {"input_ids": ids} | choose.choice([{}, {"labels": [-100, *ids[1:]]}, {"loss_mask": [0.0, 0, 1, 1]}])

    kinds = [
        lambda: {"question": cell(), "answer": cell()},
        lambda: {"instruction": cell(), "output": cell()} | choose.choice([{}, {"input": cell()}]),
        lambda: {"prompt": cell() + " ", "chosen": cell(), "rejected": cell()},
        lambda: {"prompt": cell() + " ", "completion": cell(), "label": choose.random() < 0.7},
        conversation,
        tokenised,
    ]
    return [kinds[seed % len(kinds)]() for _ in range(6)]


def saved_everywhere(records, folder):
    names = list(dict.fromkeys(name for record in records for name in record))
    table = pa.table({name: [record.get(name) for record in records] for name in names})
    cells = [[record.get(name, "") for name in names] for record in records]
    cells = [names, *([each if isinstance(each, str) else json.dumps(each) for each in row] for row in cells)]
    lines = "".join(json.dumps(record) + "\n" for record in records)

    def as_table(delimiter):
        def write(path):
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, delimiter=delimiter).writerows(cells)

        return write

    def as_workbook(path):
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)

    writers = {
        "jsonl": lambda path: path.write_text(lines),
        "json": lambda path: path.write_text(json.dumps(records, indent=1)),
        "jsonl.gz": lambda path: path.write_bytes(gzip.compress(lines.encode())),
        "csv": as_table(","),
        "tsv": as_table("\t"),
        "xlsx": as_workbook,
        "parquet": lambda path: parquet.write_table(table, path),
        "arrow": lambda path: feather.write_feather(table, path),
    }
    for suffix, write in writers.items():
        (own := folder / suffix).mkdir()
        write(own / f"train.{suffix}")
        yield own / f"train.{suffix}"
        if suffix in ("jsonl", "csv", "parquet"):
            yield own
    datasets.Dataset(table).save_to_disk(folder / "saved")
    yield folder / "saved"
    yield datasets.Dataset(table)


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_record_gives_the_same_features_in_each_container(seed, tmp_path, tokenizer):
    records = draw(seed)
    wanted = packing.tokenize(records, tokenizer, answers="both")
    for source in saved_everywhere(records, tmp_path):
        examples = source if isinstance(source, datasets.Dataset) else packing.read_examples(source)
        assert packing.tokenize(examples, tokenizer, answers="both") == wanted, source


def test_a_date_is_the_text_that_was_typed(tmp_path):
    day = datetime.datetime(2024, 5, 1)
    parquet.write_table(pa.table({"question": ["When?"], "answer": [day.date()]}), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"]), book.active.append(["When?", day]), book.save(tmp_path / "a.xlsx")
    for name in ("a.parquet", "a.xlsx"):
        assert packing.read_examples(tmp_path / name)[0]["completion"] == "2024-05-01"


def test_a_csv_on_the_hub_is_not_retyped(tmp_path, monkeypatch):
    (tmp_path / "train.csv").write_text("question,answer\nAgent?,007\nEffects?,None\n")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, **options: load(str(tmp_path), **options))
    assert [each["completion"] for each in packing.read_examples("owner/name")] == ["007", "None"]


GOOD = '{"question": "Why?", "answer": "Because."}'


@pytest.mark.parametrize("around", ["[{}]", '{{"name": "x", "data": [{}], "version": 1}}'])
@pytest.mark.parametrize(
    "bad", ['{"question": "a" "answer": "b"}', '{"question": "a", "question": "b"}', '{"q": 1}', GOOD + ","]
)
def test_a_large_json_file_gets_the_message_of_its_small_twin(tmp_path, monkeypatch, around, bad):
    (path := tmp_path / "a.json").write_text(around.format(",\n".join([GOOD] * 50 + [bad])))
    with pytest.raises(PackingError) as small:
        packing.read_examples(path)
    monkeypatch.setattr(json_records, "LARGEST_EXAMPLE", 200)
    monkeypatch.setattr(json_records, "_BLOCK", 64)
    with pytest.raises(PackingError) as large:
        packing.read_examples(path)
    assert str(large.value) == str(small.value)
