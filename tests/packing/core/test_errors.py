"""An error holds its remedies as data, and Python, the command line and the page each word them."""

import ast
import copy
import pickle
import re
import shlex
from functools import partial
from pathlib import Path

import pytest

import packing
from demos.server.hosting import Hosting
from demos.ui import problems
from packing.cli.arguments import parser, remedy_as_flag
from packing.core.errors import Message, Remedy

THINKING = Remedy("chat_template_kwargs", {"enable_thinking": True})


def on_the_command_line(message, command="pack file -o folder"):
    return message.worded(partial(remedy_as_flag, parser().parse_args(command.split())))


def test_one_error_in_three_wordings(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"question": "a", "reply": "b"}')
    with pytest.raises(packing.PackingError) as raised:
        packing.read_examples(tmp_path / "data.jsonl")
    message = raised.value.message
    assert message.cause.startswith("Line 1: its columns") and message.cause.endswith("Add it.")
    assert str(raised.value) == f"{message.cause} If it has another name, set columns={{'answer': 'MY_COLUMN'}}."
    assert on_the_command_line(message) == f"{message.cause} If it has another name, pass --columns answer=MY_COLUMN."
    assert problems.for_the_page(message, Hosting()).endswith("name, name the columns under “How they are read”.")


def test_an_option_that_is_not_on_offer_is_left_out():
    message = Message("Too large.", Remedy("dtype", "bfloat16"))
    assert on_the_command_line(message, "bench") == "Too large. Pass --dtype bfloat16."
    assert on_the_command_line(message) == problems.for_the_page(message, Hosting()) == "Too large."


def test_the_flag_that_is_advised_gives_the_value():
    flag = on_the_command_line(Message("", THINKING)).partition("Pass ")[2].removesuffix(".")
    assert parser().parse_args(["stats", "file", *shlex.split(flag)]).chat_template_kwargs == THINKING.value


def test_the_users_own_words_are_never_taken_for_advice():
    message = Message("'Set the format to text (--chat).' is not used.")
    assert problems.for_the_page(message, Hosting()) == message


@pytest.mark.parametrize("kind", [packing.PackingError, packing.PackingWarning])
@pytest.mark.parametrize("move", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
def test_remedies_survive_the_way_from_a_worker(kind, move):
    error = kind("It thinks.", THINKING)
    assert move(error).message.remedies == (THINKING,) and str(move(error)) == str(error)


def test_every_remedy_can_be_applied_somewhere_and_no_message_names_a_flag_itself():
    flags = vars(parser().parse_args(["pack", "f", "-o", "d"])) | vars(parser().parse_args(["bench"]))
    options = set()
    for file in Path(packing.__file__).parent.rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)):
            name = ast.unparse(call.func)
            if name == "Remedy":
                options.add(call.args[0].value)
            if name in ("PackingError", "Note", "Message", "warn") and file.parent.name != "cli":
                assert not re.search(r"\W--[a-z]", ast.unparse(call)), file
    assert options - flags.keys() == {"format", "tokenizer.eos_token"}  # its flag is --data-format
    assert problems._ON_THE_PAGE.keys() <= options


def test_an_error_still_takes_what_any_exception_takes():
    assert packing.PackingError("a", 2).args == ("a", 2) and packing.PackingError().message == ""
