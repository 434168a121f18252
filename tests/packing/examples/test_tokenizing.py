import copy
import itertools
import warnings

import pytest
from tokenizers.processors import TemplateProcessing

from packing import PackingError, PackingWarning, read_examples, tokenize

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Sum 2 and 3"},
    {"role": "assistant", "content": "5"},
]


def trained(feature, tokenizer):
    """The runs of text that carry loss."""
    assert all(label in (-100, token) for token, label in zip(feature["input_ids"], feature["labels"], strict=True))
    runs = itertools.groupby(feature["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_target, run in runs if is_target]


@pytest.mark.parametrize(
    ("example", "runs"),
    [
        ("Plain text.", ["Plain text.<|im_end|>"]),
        ("Ended.<|im_end|>", ["Ended.<|im_end|>"]),
        ({"prompt": "2 + 2 is", "completion": " four"}, [" four<|im_end|>"]),
        ({"prompt": "It is ", "completion": "four"}, [" four<|im_end|>"]),
        ({"messages": CHAT}, ["Hi<|im_end|>", "5<|im_end|>"]),
        ({"messages": [*CHAT[:2], {**CHAT[2], "weight": 0}, *CHAT[3:]]}, ["5<|im_end|>"]),
    ],
)
def test_the_loss_is_on_answers_and_their_eos(tokenizer, example, runs):
    assert tokenizer.pad_token == tokenizer.eos_token and "generation %}" not in tokenizer.chat_template
    assert trained(tokenize([example], tokenizer)[0], tokenizer) == runs


def test_a_conversation_has_the_tokens_of_its_template(tokenizer):
    wanted = tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert tokenize([{"messages": CHAT}], tokenizer)[0]["input_ids"] == wanted
    pair = tokenize([{"prompt": "Hi", "completion": "Hi"}], tokenizer, chat=True)[0]
    assert pair["input_ids"] == tokenizer.apply_chat_template(CHAT[1:3])["input_ids"]


def test_there_is_exactly_one_bos(tokenizer):
    own = copy.deepcopy(tokenizer)
    own.backend_tokenizer.post_processor = TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    examples = ["a", "<|im_start|>a", {"prompt": "a", "completion": "b"}, {"messages": CHAT}]
    for feature in tokenize(examples, own, chat=False):
        assert feature["input_ids"][0] == 1 != feature["input_ids"][1]


def test_tools_that_the_template_lacks_are_written_out_and_said(tokenizer):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 2}'}}]}
    example = {"messages": [CHAT[3], call, {"role": "tool", "content": "5"}, CHAT[4]], "tools": [{"name": "adder"}]}
    with pytest.warns(PackingWarning, match="no place for") as said:
        feature = tokenize([example], tokenizer)[0]
    assert len(said) == 2 and "adder" in tokenizer.decode(feature["input_ids"])
    assert trained(feature, tokenizer) == ['{"name": "add", "arguments": {"a": 2}}<|im_end|>', "5<|im_end|>"]


def test_a_turn_that_the_template_drops_is_an_error(tokenizer):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(PackingError, match=r"Example 1: .* leaves out message 1"):
        tokenize([{"messages": CHAT}], tokenizer, chat_template=template)


def test_an_example_with_no_target_is_said(tokenizer):
    with pytest.warns(PackingWarning, match="no token to train on: 1 example, first at example 2"):
        tokenize(["fine", {"messages": CHAT[:2]}], tokenizer)


def test_public_files_train_on_every_answer(public_data, tokenizer):
    for path in (public_data / "sft").iterdir():
        examples = read_examples(path)[:80]
        with warnings.catch_warnings(action="ignore"):
            features = tokenize(examples, tokenizer)
        for example, feature in zip(examples, features, strict=True):
            turns = [m for m in example.get("messages", []) if m["role"] == "assistant" and m.get("weight", 1)]
            answers = [m["content"] for m in turns] or [example["completion"]]
            for answer, run in zip(answers, trained(feature, tokenizer), strict=True):
                assert answer.strip() in run and run.endswith(tokenizer.eos_token)


@pytest.mark.parametrize(
    ("turn", "runs"),
    [
        ("{{ m.content }} END\n", ["Hi END", "5 END", "<|im_end|>"]),
        ("{{ m.content }}\n\n", ["Hi", "5", "<|im_end|>"]),
        ("{{ m.content | upper }}<|im_end|>", ["HI<|im_end|>", "5<|im_end|>"]),
        (
            "{{ raise_exception('') if messages[0].role != 'system' }}{{ m.content }}.<|im_end|>",
            ["Hi.<|im_end|>", "5.<|im_end|>"],
        ),
    ],
)
def test_home_made_templates(tokenizer, turn, runs):
    template = "{% for m in messages %}### {{ m.role }}\n" + turn + "{% endfor %}"
    template += "{% if add_generation_prompt %}### assistant\n{% endif %}"
    assert trained(tokenize([{"messages": CHAT}], tokenizer, chat_template=template)[0], tokenizer) == runs
