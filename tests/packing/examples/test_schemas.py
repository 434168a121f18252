"""Every part of a record is used, or refused, or named in a warning."""

import contextlib
import copy
import csv
import io
import itertools
import json
import re
import warnings

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from packing import PackingError, PackingWarning, tokenize
from packing.examples.formats import ReadOptions
from packing.examples.reading import read_bytes, read_paste
from packing.examples.tokenizing import Tokenizing

# Writes every part of a turn, so that nothing is lost for want of a place.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ style }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %} {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, GOOD, BAD = turn("user", "Name a fish."), turn("assistant", "Trout."), turn("assistant", "Otter.")
TOOL = {"name": "weather", "description": "The sky.", "input_schema": {"type": "object"}}
CALLED = ['(Look.) weather{"town": "Leith"}', "No."]

# name -> (record, the stretches that carry loss by default)
RECORDS = {
    **{
        f"the mark {mark}": ({"messages": [ASK, {**BAD, mark: off}, ASK, {**GOOD, mark: on}]}, ["Trout."])
        for mark, off, on in [
            ("weight", 0, 1),
            ("train", False, True),
            ("training", "false", "true"),
            ("loss", False, True),
            ("loss_weight", 0.0, 1.0),
            ("masked", True, False),
        ]
    },
    "a mark on every part": (
        {"messages": [ASK, turn("assistant", [{"type": "text", "text": "Otter.", "train": False}]), ASK, GOOD]},
        ["Trout."],
    ),
    "LLaMA-Factory's parts": (
        {
            "messages": [
                turn("user", [{"type": "text", "value": "Is it raining?"}], loss_weight=0.0),
                turn(
                    "assistant",
                    [
                        {"type": "reasoning", "value": "Look."},
                        {"type": "tool_call", "value": '{"name": "weather", "arguments": {"town": "Leith"}}'},
                    ],
                ),
                turn("tool", [{"type": "text", "value": "dry"}]),
                turn("assistant", [{"type": "text", "value": "No."}]),
            ]
        },
        CALLED,
    ),
    "Anthropic's blocks": (
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "tools": [TOOL],
            "messages": [
                turn("user", "Is it raining?"),
                turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "Look.", "signature": "x"},
                        {"type": "tool_use", "id": "t1", "name": "weather", "input": {"town": "Leith"}},
                    ],
                ),
                turn("user", [{"type": "tool_result", "tool_use_id": "t1", "content": "dry", "is_error": False}]),
                turn("assistant", "No."),
            ],
        },
        CALLED,
    ),
    "Gemini's parts": (
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "tools": [{"functionDeclarations": [{"name": "weather"}]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Is it raining?"}]},
                {
                    "role": "model",
                    "parts": [
                        {"text": "Look.", "thought": True},
                        {"functionCall": {"name": "weather", "args": {"town": "Leith"}}},
                    ],
                },
                {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"sky": "dry"}}}]},
                {"role": "model", "parts": [{"text": "No."}]},
            ],
        },
        CALLED,
    ),
    "OpenOrca": ({"id": "a", "system_prompt": "Be brief.", "question": "Fish?", "response": "Trout."}, ["Trout."]),
    "problem and solution": ({"problem": "Halve 12.", "solution": "6"}, ["6"]),
    "instances": (
        {
            "instruction": "Opposite?",
            "instances": [{"input": "hot", "output": "cold"}, {"input": "up", "output": "down"}],
        },
        ["cold", "down"],
    ),
    "segments": ({"segments": [{"label": False, "text": "Two and two:"}, {"label": True, "text": " four"}]}, [" four"]),
    "template variables": ({"messages": [ASK, GOOD], "chat_template_kwargs": {"style": "Terse."}}, ["Trout."]),
    "a good label": ({"prompt": "Fish?", "completion": " Trout.", "label": True}, [" Trout."]),
}
PAIRS = {
    "texts": {"prompt": "Name a fish.\n", "chosen": "Trout.", "rejected": "Otter."},
    "Orca": {"system": "", "question": "Name a fish.", "chosen": "Trout.", "rejected": "Otter."},
    "whole texts": {"chosen": "Name a fish. Trout.", "rejected": "Name a fish. Otter."},
    "transcripts": {
        side: f"\n\nHuman: Name a fish.\n\nAssistant: {m['content']}"
        for side, m in [("chosen", GOOD), ("rejected", BAD)]
    },
    "turns": {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
    "whole conversations": {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
    "UltraFeedback": {"prompt": "Name a fish.", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
    "ShareGPT": {"conversations": [{"from": "human", "value": "Name a fish."}], "chosen": GOOD, "rejected": BAD},
    "OpenAI": {"input": {"messages": [ASK], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}


def read(*records):
    return read_paste("\n".join(map(json.dumps, records)), ReadOptions())


def trained(features, tokenizer):
    runs = (run for each in features for run in itertools.groupby(each["labels"], lambda label: label != -100))
    return [tokenizer.decode(list(run)).removesuffix("<|im_end|>") for is_target, run in runs if is_target]


def leaves(value, path=()):
    """The path to every text in a record."""
    if isinstance(value, str):
        yield path
    elif isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


def at(record, path):
    for key in path:
        record = record[key]
    return record


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RECORDS)
def test_what_is_trained_on(tokenizer, name):
    record, wanted = RECORDS[name]
    examples = read(record)
    features = tokenize(examples, tokenizer, chat_template=TEMPLATE)
    assert trained(features, tokenizer) == wanted and not examples.notes
    assert features == tokenize([record], tokenizer, chat_template=TEMPLATE)
    text = " ".join(tokenizer.decode(each["input_ids"]) for each in features)
    sentences = [at(record, path) for path in leaves(record) if at(record, path).endswith((".", "?", "dry"))]
    assert all(sentence in text for sentence in sentences)


@pytest.mark.parametrize("name", PAIRS)
def test_a_rejected_answer_is_trained_on_only_when_asked_for(tokenizer, name):
    examples = read(PAIRS[name])
    assert examples.pairs == 1 and "preference pairs" in examples.description and not examples.notes
    with pytest.warns(PackingWarning, match="rejected or badly labelled answer was left out: 1 example"):
        [default] = tokenize(examples, tokenizer)
    with warnings.catch_warnings(action="error"):
        both = tokenize(examples, tokenizer, answers="both")
        assert tokenize(examples, tokenizer, answers="chosen") == [default]
        [rejected] = tokenize(examples, tokenizer, answers="rejected")
    assert both == [{**default, "chosen": True}, {**rejected, "chosen": False}]
    assert [text.strip() for text in trained(both, tokenizer)] == ["Trout.", "Otter."]
    assert all(tokenizer.decode(each["input_ids"]).count("Name a fish.") == 1 for each in both)


@pytest.mark.parametrize("mark", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": False}, {"train": False}])
@pytest.mark.parametrize("record", [{"prompt": "Fish?", "completion": " Otter."}, {"messages": [ASK, BAD]}])
def test_a_badly_labelled_answer_is_left_out(tokenizer, record, mark):
    examples = read(record | mark, "Fine.")
    with pytest.warns(PackingWarning, match="badly labelled"):
        assert trained(tokenize(examples, tokenizer), tokenizer) == ["Fine."]
    numbered = Tokenizing(tokenizer, answers="both").numbered(examples, print)
    assert [(number, feature["chosen"]) for number, feature in numbered] == [(1, False), (2, True)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Where?", "answers": [{"text": "Here."}]}, "no place for the 'question'"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": "a.jpg"}])]}, "a part that is not text"),
        ({"messages": [ASK, {**GOOD, "loss_weight": 0.5}]}, "message 2 has the loss_weight 0.5"),
        ({"messages": [turn("assistant", ["a", {"text": "b", "train": False}])]}, "only some of its parts"),
        ({"segments": [{"text": "a"}]}, "segment 1 needs"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
    ],
)
def test_what_cannot_be_used_is_refused(record, message):
    with pytest.raises(PackingError, match=message):
        read(record)


def test_metadata_is_only_described_and_all_else_is_warned_of(tokenizer):
    record = {"id": 7, "source": "web", "notes": "", "messages": [{**ASK, "train": True}, GOOD], "images": ["a.jpg"]}
    examples = read(record)
    assert "Columns not used: id, source, notes, images," in examples.description
    assert [note.split(" is not used")[0] for note in examples.notes] == [
        "'images'",
        "'the mark to train on a user turn'",
    ]
    with pytest.warns(PackingWarning, match="'images' is not used"):
        tokenize([{"text": "A heron.", "images": ["a.jpg"]}], tokenizer)


ALL = [record for record, _ in RECORDS.values()] + list(PAIRS.values())


@settings(max_examples=300)
@given(record=st.sampled_from(ALL), data=st.data())
def test_a_part_added_at_any_depth_is_used_or_named(tokenizer, record, data):
    record = copy.deepcopy(record)
    objects = [path[:end] for path in leaves(record) for end in range(len(path)) if isinstance(path[end], str)]
    at(record, data.draw(st.sampled_from(objects)))["remark"] = "Zebra."
    examples = read(record)
    said = list(examples.notes)
    features = [
        each
        for _, each in Tokenizing(tokenizer, chat_template=TEMPLATE, answers="both").numbered(examples, said.append)
    ]
    assert "remark" in " ".join(said) or any("Zebra." in tokenizer.decode(each["input_ids"]) for each in features)


@settings(max_examples=300)
@given(record=st.sampled_from(ALL), data=st.data())
def test_any_value_in_any_place_gives_features_or_a_clear_error(tokenizer, record, data):
    record = copy.deepcopy(record)
    path = data.draw(st.sampled_from([path[:end] for path in leaves(record) for end in range(1, len(path) + 1)]))
    odd = [None, "", " ", 0, 1.5, True, [], {}, [[]], [None], [{}], {"a": None}, ["a"], "[{}]", float("nan"), "\ud800"]
    at(record, path[:-1])[path[-1]] = data.draw(st.sampled_from(odd))
    with contextlib.suppress(PackingError):
        numbered = Tokenizing(tokenizer, chat_template=TEMPLATE, answers="both").numbered(read(record), print)
        features = [feature for _, feature in numbered]
        assert all(len(each["input_ids"]) == len(each["labels"]) for each in features)


TABULAR = [each for each in ALL if not re.search("instances|Instruction|preferred|'from'|'system': \\[", str(each))]


@given(
    record=st.sampled_from(TABULAR),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
    title=st.sampled_from(["", "Café data\r\n", "Exported on Monday, by hand\r\n\r\n"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_however_a_table_was_saved_it_reads_like_the_json(record, separator, encoding, title, case):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([map(case, record), [], cells])
    assert read_bytes((title + text.getvalue()).encode(encoding), "a.csv", ReadOptions()) == read(record)


def test_chosen_columns_are_kept(tokenizer):
    records = [{"ID": 7, "score": 0.5, "question": "Q", "answer": "A"}, {"id": 8, "text": "T"}]
    for examples in (records, read(*records)):
        with warnings.catch_warnings(action="error"):
            features = tokenize(examples, tokenizer, keep=["id", "score", "answer"])
        assert [(each["id"], each["score"], each["answer"]) for each in features] == [(7, 0.5, "A"), (8, None, None)]
        with pytest.raises(PackingError, match=r"No example has the column 'idd'.*ID, score"):
            tokenize(examples, tokenizer, keep=["idd"])


def test_a_prompt_that_runs_into_its_completion_is_counted(tokenizer):
    prompts = ["the house", "the house ", "the house\n", "a house"]
    with pytest.warns(PackingWarning, match="runs into the completion.*: 2 examples, first at example 1. End the"):
        features = tokenize([{"prompt": prompt, "completion": "das Haus"} for prompt in prompts], tokenizer)
    assert trained(features, tokenizer)[0] == " housedas Haus"


@pytest.mark.parametrize("name", ["LLaMA-Factory's parts", "Gemini's parts", "instances", "the mark masked", "OpenAI"])
def test_parquet_which_fills_absent_keys_with_null_reads_like_the_json(name):
    record = PAIRS.get(name) or RECORDS[name][0]
    parquet.write_table(pa.Table.from_pylist([record]), file := io.BytesIO())
    examples = read_bytes(file.getvalue(), "a.parquet", ReadOptions())
    assert examples == read(record) and not examples.notes
