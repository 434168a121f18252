import gzip
import io
import json
import os

import datasets
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from packing import PackingError, PackingWarning, read_examples
from packing.examples.columns import UnknownColumns
from packing.examples.formats import ReadOptions
from packing.examples.reading import read_bytes, read_paste
from packing.examples.recognising import parse_columns
from packing.examples.schemas import FIELDS

PAIRS = [{"prompt": "Café, or\ntea?", "completion": "007"}, {"prompt": 'Say "NA"', "completion": "1.50"}]
LINES = "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS)
CSV = 'prompt,completion\n"Café, or\ntea?",007\n"Say ""NA""",1.50\n'


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


FILES = {
    "clean.jsonl": LINES,
    "list.json": json.dumps(PAIRS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": PAIRS}),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "upper.jsonl": LINES.replace("prompt", "Prompt "),
    "misnamed.csv": LINES,
    "fenced.json": f"```json\n{json.dumps(PAIRS, indent=2)}\n```\n",
    "clean.csv": CSV,
    "fenced.csv": f"```csv\n{CSV}```",
    "spaced.csv": 'prompt, completion\n"Café, or\ntea?", 007\n"Say ""NA""", "1.50"\n',
    "misnamed.json": CSV,
    "tabs.tsv": 'prompt\tcompletion\n"Café, or\ntea?"\t007\nSay "NA"\t1.50\n',
    "semicolons.csv": 'PROMPT;Completion;\n"Café, or\ntea?";007;\n;;\n"Say ""NA""";1.50;\n',
    "utf16.csv": CSV.encode("utf-16"),
    "data.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "data.parquet": as_parquet(PAIRS),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", FILES)
def test_however_it_was_saved_the_text_is_the_same(read, name):
    assert read(name, FILES[name]) == PAIRS


@pytest.mark.parametrize(("content", "note"), [("My data\n\n" + CSV, "My data"), (CSV.encode("cp1252"), "1252")])
def test_what_is_skipped_or_guessed_is_said(read, content, note):
    with pytest.warns(PackingWarning, match=note):
        assert read("a.csv", content) == PAIRS


def test_saved_datasets_and_their_splits(tmp_path):
    splits = {"train": datasets.Dataset.from_list(PAIRS), "test": datasets.Dataset.from_list(PAIRS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read_examples(tmp_path) == PAIRS and read_examples(tmp_path, split="test") == PAIRS[:1]


def test_a_dataset_on_the_hub_is_loaded_by_name(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", {"owner/name": {"train": datasets.Dataset.from_list(PAIRS)}}.get)
    assert read_examples("owner/name") == PAIRS


def test_plain_text_by_line_or_paragraph(read):
    assert read("a.txt", "one, text\ntwo\n\n[3]") == [{"text": "one, text"}, {"text": "two"}, {"text": "[3]"}]
    assert read("a.txt", "one\ntwo\n\nthree", paragraphs=True) == [{"text": "one\ntwo"}, {"text": "three"}]


def test_columns_can_be_named(read):
    with pytest.warns(PackingWarning, match="'text' is not used"):
        examples = read("a.csv", "q,a,text\nhi,ho,x\n", columns={"prompt": "q", "completion": "a"})
    assert examples == [{"prompt": "hi", "completion": "ho"}]
    assert examples.description == "1 example: prompt/completion, CSV. Columns not used: text."


TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}],
}


@pytest.mark.parametrize(
    ("record", "schema", "example"),
    [
        ({"question": "Q", "answer": "A"}, "question/answer", {"prompt": "Q\n", "completion": "A"}),
        ({"instruction": "Q", "input": "C", "output": "A"}, "Alpaca", {"prompt": "Q\n\nC\n", "completion": "A"}),
        ({"instruction": "Q", "context": "", "response": "A"}, "Dolly", {"prompt": "Q\n", "completion": "A"}),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            "ShareGPT",
            {"messages": TURNS},
        ),
        ({"conversations": [{"from": "function_call", "value": '{"name": "f"}'}]}, "ShareGPT", {"messages": [CALL]}),
        ({"messages": TURNS, "system": "S"}, "OpenAI", {"messages": [{"role": "system", "content": "S"}, *TURNS]}),
        ({"input_ids": [4, 5], "completion_mask": [0, 1]}, "tokenised", {"input_ids": [4, 5], "labels": [-100, 5]}),
    ],
)
def test_schemas(read, record, schema, example):
    examples = read("a.jsonl", json.dumps(record))
    assert examples == [example] and schema in examples.description


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "no examples"),
        ("a.jsonl", LINES + '{"text": "open}\n', "Line 3.*broken JSON"),
        ("a.jsonl", LINES + '{"prompt": "only"}', "Line 3.*match no known format"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "Line 1.*twice"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "x"}]}', "message 1 has the role"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "must match"),
        ("a.jsonl", '{"text": "a", "id": 1, "id": 1}', "'id' stands twice"),
        ("a.jsonl", "[1, 2, 3]\n[4, 5, 6]\n", "Line 1.*If these are token ids"),
        ("a.jsonl", '["q1", "a1"]\n["q2", "a2"]\n', "Line 2.*lists of texts"),
        ("a.json", '[["q1", "a1"], ["q2", "a2"]]', "Example 1.*must be a string or an object"),
        ("a.txt", "{'text': 'a'}", "broken JSON"),
        ("a.json", "[{" + '"a":{' * 5000, "nests over 64"),
        ("a.csv", CSV + "a,b,c\n", "Line 5: 3 cells"),
        ("a.csv", "x,y\n1,2\n", "Line 1.*'x', 'y'"),
        ("a.csv", "text\n日本語です".encode("shift_jis"), "Line 2.*encoding"),
        ("a.gz", gzip.compress(b"x" * 99, mtime=0)[:-9], "cut short"),
        ("a.parquet", as_parquet(PAIRS)[:-9], "cut short"),
        ("a.xlsx", b"PK\x03\x04", "Excel"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_its_cause_and_line(read, name, content, message):
    with pytest.raises(PackingError, match=message):
        read(name, content)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(PackingError, match="no file or folder"):
        read_examples("data/train.jsonl")


def test_compressed_data_is_limited_by_its_unpacked_size():
    for data in (gzip.compress(b"x" * 2**22), as_parquet([{"text": "x" * 2**16}] * 64)):
        with pytest.raises(PackingError, match="larger than 1 MB"):
            read_bytes(data, "a", ReadOptions(max_bytes=2**20))


@pytest.mark.parametrize(
    ("name", "number", "schema"),
    [
        ("gsm8k_test.jsonl", 1319, "question/answer"),
        ("dolly_100.jsonl", 100, "Dolly"),
        ("ropes_prompt_completion.jsonl", 200, "prompt/completion"),
        ("sharegpt_dummy.json", 500, "ShareGPT"),
        ("sharegpt_glaive_toolcall_en.json", 300, "ShareGPT"),
        ("openai_toolcall_stock.jsonl", 86, "OpenAI messages"),
        ("openai_messages_gsm8k.jsonl", 449, "OpenAI messages"),
    ],
)
def test_public_files(public_data, name, number, schema):
    assert read_examples(public_data / "sft" / name).description.startswith(f"{number:,} examples: {schema},")


WORDS = st.sampled_from(
    [
        *FIELDS,
        "role",
        "content",
        "from",
        "value",
        "user",
        "assistant",
        "tool",
        "tool_calls",
        "name",
        "weight",
        "train",
        "type",
        "parts",
        "thinking",
        "tool_use",
        "tool_result",
        "functionCall",
        "function",
        "tool_responses",
        "data",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@settings(max_examples=400)
@given(VALUES.map(json.dumps) | st.dictionaries(WORDS, VALUES).map(json.dumps) | st.text())
def test_any_paste_gives_a_clear_error_or_examples_that_read_as_themselves(text):
    try:
        examples = read_paste(text, ReadOptions())
    except PackingError:
        return
    again = read_paste(json.dumps(examples), ReadOptions(format="json"))
    assert json.dumps(again, sort_keys=True) == json.dumps(examples, sort_keys=True)


@settings(max_examples=600)
@given(st.sampled_from(sorted(FILES)), st.integers(0, 700), st.integers(0, 4), st.binary(max_size=4))
def test_any_damaged_file_gives_examples_or_a_clear_error(name, at, cut, junk):
    data = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    at %= len(data)
    damaged = data[:at] + junk + data[at + cut :]
    try:
        examples = read_bytes(damaged, name, ReadOptions(max_bytes=2**20))
    except PackingError:
        assert damaged != data
    else:
        assert examples == PAIRS or damaged != data
        assert all(isinstance(value, str) for example in examples for value in example.values())


def test_json_under_a_comment_is_refused_and_not_read_as_plain_text():
    with pytest.raises(PackingError, match="Line 1, column 1: broken JSON"):
        read_paste("// exported\n" + json.dumps(PAIRS, indent=2), ReadOptions())
    assert len(read_paste("# A title\nSome text", ReadOptions())) == 2


def test_files_of_a_folder_that_are_not_read_are_named(tmp_path):
    for name in ("a_test.jsonl", "other.jsonl"):
        (tmp_path / name).write_text(LINES)
    with pytest.warns(PackingWarning, match="Left out 1 file of the folder: other.jsonl"):
        assert list(read_examples(tmp_path)) == PAIRS


@pytest.mark.parametrize(
    "text",
    [
        "A computer has a keyboard, input, output, and a screen.\nIt is small.\nIt is cheap.",
        "The parts are these:\ninput, output\nBoth are needed.",
        "First we look at\nstorage, input, output, memory\nthen at one, two, three, four",
        "input, output\nare the two words for today.\nLearn them.",
        "{name} went to the shop.\n{name} came home.",
        "{0} and {1}\n[a] and [b]",
    ],
)
def test_prose_is_not_taken_for_a_table_or_for_json(read, text):
    wanted = [{"text": line} for line in text.splitlines()]
    assert read("a.txt", text) == read_paste(text, ReadOptions()) == wanted


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("sentence,kind\nHello,greeting\nA word,text\nBye,greeting\n", ["sentence", "kind"]),
        ("word,opposite\nhot,cold\ninput,output\nup,down\n", ["word", "opposite"]),
        ("word\nimage\ntext\nsound\n", ["word"]),
        ("My words\n\nword;opposite\nhot;cold\n", ["word", "opposite"]),
    ],
)
def test_a_data_row_is_not_taken_for_the_header(read, content, names):
    with pytest.raises(UnknownColumns, match="match no known format") as raised:
        read("a.csv", content)
    assert raised.value.columns == names


def test_a_stated_format_is_obeyed(read):
    assert read("a.jsonl", LINES, format="text") == [{"text": line} for line in LINES.splitlines()]
    assert read("a.txt", "text\nhello", format="csv") == [{"text": "hello"}]
    assert read("a.txt", '"one"\n"two"', format="jsonl") == [{"text": "one"}, {"text": "two"}]
    for wrong, message in (("json", "broken JSON"), ("parquet", "not Parquet"), ("xml", "Unknown format")):
        with pytest.raises(PackingError, match=message):
            read("a.csv", CSV, format=wrong)


@pytest.mark.parametrize(
    "typed",
    [
        "question=Town, country,answer=Reply",
        "QUESTION=\"town, COUNTRY\", Answer='reply'",
        "“question=Town, country , answer = Reply,”",
        '"answer"="Reply", "question"="Town, country"',
    ],
)
def test_a_mapping_takes_quotes_any_case_and_commas(read, typed):
    examples = read("a.csv", '"Town, country",Reply\nAyr,Yes\n', columns=parse_columns([typed]))
    assert examples == [{"prompt": "Ayr\n", "completion": "Yes"}] and examples.columns == ["Town, country", "Reply"]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("prompt=query", "'prompt' needs 'completion' or 'response' beside it"),
        ("question=qeury,answer=reply", "do not include 'qeury'.*Did you mean 'query'"),
        ("question=query,answer=reply,context=notes", "do not include 'notes', which was named as the context"),
        ("prompt=query,answer=reply", "no format has together"),
        ("reply=answer", "The field comes first, as in answer=reply"),
        ("prompt=query,prompt=reply", "named twice"),
        ("query", "does not say which field"),
        ("prompt=", "names no column"),
    ],
)
@pytest.mark.parametrize("content", ["query,reply\na,b\n", '{"query": "a", "reply": "b"}'])
def test_a_mapping_says_what_is_missing(typed, message, content):
    with pytest.raises(PackingError, match=message):
        read_paste(content, ReadOptions(parse_columns([typed])))


@pytest.mark.parametrize("name", FILES)
def test_the_size_of_the_blocks_makes_no_difference(read, name, monkeypatch):
    monkeypatch.setattr("packing.examples.formats._HEAD", 45)
    for block in (1, 7):
        monkeypatch.setattr("packing.examples.json_records._BLOCK", block)
        monkeypatch.setattr("packing.examples.binary._BLOCK", block)
        assert read(name, FILES[name]) == PAIRS
        with pytest.raises(PackingError, match="Line 3, column 10: broken JSON"):
            read("a.jsonl", LINES + '{"text": oops}\n' + LINES)


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, LINES.encode())
    os.close(writing)
    assert read_examples(f"/dev/fd/{reading}") == PAIRS
    os.close(reading)
