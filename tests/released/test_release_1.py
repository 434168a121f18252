"""What the first release (53886a4) offered and stored still works. The `.pt` files were saved by it.

Its packed folders, links, endpoints and reports are tested beside the code that reads them.
"""

import dataclasses
import inspect
import shlex
from pathlib import Path

import pytest
import torch

import packing
from packing.cli.arguments import parser
from tests.support import error, make_features, run_alone, run_packed

SIGNATURES = Path(__file__).with_name("signatures.txt").read_text().splitlines()
MODEL = "--device cpu --dtype float32 --attention sdpa"
DATA = "--tokenizer t --columns prompt=q --split train --encoding utf-8 --paragraphs --chat --trust-remote-code"


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.split()[0])
def test_each_function_takes_the_arguments_that_it_took(line):
    """A line holds a name, then its arguments in order, with `*` before those that are keyword-only."""
    name, *arguments = line.split()
    positional = arguments[: arguments.index("*")]
    signature = inspect.signature(getattr(packing, name))
    assert list(signature.parameters)[: len(positional)] == [text.partition("=")[0] for text in positional]
    signature.bind(*[None for text in positional if "=" not in text])
    for argument, _, default in (text.partition("=") for text in arguments if "=" in text):
        assert repr(signature.parameters[argument].default) == default


@pytest.mark.parametrize(
    "command",
    [
        f"stats f --capacity 8 16 --batch-size 2 --json {DATA}",
        f"pack f -o d --output d --capacity 8 --strategy bfd --overflow drop --seed 1 {DATA}",
        f"check m --recipe naive --isolate --train --max-length 9 --data f --format html -o r {MODEL} {DATA}",
        "check m --collator a:b --forward a:c --json --output r",
        f"bench m --random-weights --data f --capacity 8 --rows 1 --rounds 1 --arms isolate --json {MODEL} {DATA}",
        "bench --lengths short",
    ],
)
def test_each_flag_is_still_taken(command):
    assert parser().parse_args(shlex.split(command)).command == command.split()[0]


@pytest.mark.filterwarnings("ignore::packing.PackingWarning")
@pytest.mark.parametrize(("architecture", "cut"), [("lfm2", "model.layers.0.conv"), ("bloom", "transformer")])
@pytest.mark.parametrize("explain_first", [False, True])
def test_an_isolated_model_that_was_saved_whole(architecture, cut, explain_first):
    model = torch.load(Path(__file__).with_name(f"isolated_{architecture}.pt"), weights_only=False)
    features = make_features([13, 19, 11])
    if explain_first:
        assert [*packing.explain(model).per_segment] == [cut]
    assert max(map(error, run_packed(model, features), run_alone(model, features))) < 1e-4
    how = packing.explain(model)
    assert [field.name for field in dataclasses.fields(how)][:3] == ["one_pass", "kernels", "per_segment"]
    assert (how.one_pass, [*how.per_segment]) == (architecture == "lfm2", [cut])
