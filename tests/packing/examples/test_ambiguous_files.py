"""Where a file can mean two things, it is refused with the option that settles it, and that option works."""

import json
from pathlib import Path

import pytest
import trl

import packing
from packing import PackingError

pytestmark = pytest.mark.filterwarnings("ignore::packing.PackingWarning")


@pytest.fixture
def texts(tmp_path, tokenizer):
    def read(records, columns=None, **options):
        (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        features = packing.tokenize(packing.read_examples(path, columns=columns), tokenizer, **options)
        return [tokenizer.decode(feature["input_ids"]) for feature in features]

    return read


def remedies(call, *arguments):
    with pytest.raises(PackingError) as refusal:
        call(*arguments)
    return [{remedy.option: remedy.value} for remedy in refusal.value.message.remedies]


@pytest.mark.parametrize("labels", [(1, 0), ("yes", "no"), ("good", "bad")])
def test_a_label_that_may_be_a_class(texts, labels):
    records = [{"prompt": "Mood:", "completion": f" {label}", "label": label} for label in labels]
    assert [len(texts(records, **remedy)) for remedy in remedies(texts, records)] == [1, 2]
    assert len(texts(records, keep=["label"])) == 2 and len(texts(records, columns={"label": "label"})) == 1


def test_true_and_false_are_marks_only_in_ktos_format(texts):
    assert len(texts([{"prompt": "Q ", "completion": "A", "label": label} for label in (True, False)])) == 1
    assert remedies(texts, [{"question": "Is it?", "answer": "No", "label": False}])


@pytest.mark.parametrize("sides", [("Four.", "Five."), ("It is four.", "It is five.")])
def test_a_pair_whose_prompt_is_elsewhere_or_null(texts, sides):
    pair = dict(zip(("chosen", "rejected"), sides, strict=True))
    [remedy] = remedies(texts, [{"task": "Add 2 and 2. ", **pair}])
    assert texts([{"task": "Add 2 and 2. ", **pair}], **remedy)[0].startswith(f"Add 2 and 2. {sides[0]}")
    with pytest.raises(PackingError, match="Line 2: its preference pair has no prompt"):
        texts([{"prompt": "Add. ", **pair}, {"prompt": None, **pair}])


@pytest.mark.parametrize("column", ["source", "topic", "english"])
def test_a_column_that_holds_the_input(texts, column):
    pairs = {"Good morning": "Bonjour", "Thanks": "Merci"}
    records = [{"instruction": "Translate.", column: english, "output": french} for english, french in pairs.items()]
    put_in, left_out = (texts(records, **remedy)[0] for remedy in remedies(texts, records))
    assert "Good morning" in put_in and "Good morning" not in left_out


def test_a_source_that_is_metadata_passes(texts):
    sources = ["Stack Overflow", "gsm8k", "Open Orca"]
    records = [{"question": f"Q{number}", "answer": "A", "source": sources[number % 3]} for number in range(12)]
    assert len(texts(records[:2])) == 2 and len(texts(records)) == 12


def test_one_file_in_two_formats(texts):
    first = {"instruction": "Name a tree.", "output": "Oak."}
    records = [first, {"instruction": "Another?", "output": "Elm.", "history": [list(first.values())]}]
    found = [["<|im_start|>" in text for text in texts(records, **remedy)] for remedy in remedies(texts, records)]
    assert found == [[True, True], [False, True]]


@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill", None])
@pytest.mark.parametrize("inline", [False, True])
def test_all_reasoning_is_trained_on_once(tokenizer, template, inline):
    def answer(number):
        own = {"content": f"<think>\nTHOUGHT{number}\n</think>\n\nSo."}
        return {"role": "assistant"} | (own if inline else {"content": "So.", "reasoning_content": f"THOUGHT{number}"})

    source = template and (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    messages = [turn for number in (1, 2) for turn in ({"role": "user", "content": "Why?"}, answer(number))]
    features = packing.tokenize([{"messages": messages}], tokenizer, chat_template=source)
    trained = tokenizer.decode([label for feature in features for label in feature["labels"] if label != -100])
    assert trained.count("THOUGHT1") == trained.count("THOUGHT2") == 1
    assert ("THOUGHT1" in tokenizer.decode(features[-1]["input_ids"])) == (template is None)  # as at inference
