"""What each release offered and stored still works. The files in a release's folder were written by that release.

Packed folders, links, endpoints and reports are tested beside the code that reads them, and the browser's storage in
tests/browser.
"""

import copy
import inspect
import io
import re
import shlex
from pathlib import Path

import pytest
import torch

import packing
from packing.cli.arguments import parser
from tests.support import distinct_tokens, error, make_family, make_features, run_alone, run_packed, run_padded

HERE = Path(__file__).parent
SIGNATURES = sorted({line for file in HERE.glob("*/signatures.txt") for line in file.read_text().splitlines()})
# CHANGELOG.md says what to do about each: the data now decides the first two, and `pack` needs a tokenizer.
NEW_DEFAULTS = re.compile(r"chat|per_turn|\w+ --(chat|per-turn) 0 False|pack --tokenizer .*")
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
        assert repr(signature.parameters[argument].default) == default or NEW_DEFAULTS.fullmatch(argument)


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


def test_each_flag_takes_as_many_values_and_has_its_default():
    """A line holds a command, a flag, its number of values, and its default."""
    [commands] = (action.choices for action in parser()._actions if action.dest == "command")
    offered = {
        f"{name} {flag} {1 if action.nargs is None else action.nargs} {action.default!r}"
        for name, command in commands.items()
        for action in command._actions
        for flag in action.option_strings
    }
    changed = set((HERE / "7cff2c5/flags.txt").read_text().splitlines()) - offered
    assert all(map(NEW_DEFAULTS.fullmatch, changed)), changed


@pytest.mark.filterwarnings("ignore::packing.PackingWarning")
@pytest.mark.parametrize("release", ["53886a4", "7cff2c5", "3a05b6a"])
@pytest.mark.parametrize(("architecture", "cut"), [("lfm2", "model.layers.0.conv"), ("bloom", "transformer")])
@pytest.mark.parametrize("explain_first", [False, True])
def test_an_isolated_model_that_was_saved_whole(release, architecture, cut, explain_first):
    model = torch.load(HERE / release / f"isolate_{architecture}.pt", weights_only=False)
    features = make_features([13, 19, 11])
    if explain_first:
        assert [*packing.explain(model).per_segment] == [cut]
    assert max(map(error, run_packed(model, features), run_alone(model, features))) < 1e-4
    how = packing.explain(model)
    assert (how.one_pass, [*how.per_segment]) == (architecture == "lfm2", [cut])


@pytest.mark.parametrize("file", sorted(f"{path.parent.name}/{path.stem}" for path in HERE.glob("*/autopack_*.pt")))
def test_an_autopacked_model_that_was_saved_whole_can_be_copied_and_saved_again(file):
    """The Mistral trained with checkpointing and NEFTune."""
    model, family = torch.load(HERE / f"{file}.pt", weights_only=False), make_family()
    untouched = type(model)(model.config).eval()
    untouched.load_state_dict(model.state_dict())
    wanted = run_alone(untouched, family)
    torch.save(model, saved := io.BytesIO())
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False), model):
        assert packing.explain(each).slots == 6 * 19  # of the call before it was saved
        assert max(map(error, run_padded(each, family, "left"), wanted)) < 1e-4
        assert packing.explain(each).computed_tokens == distinct_tokens(family)
    assert run_padded(model.train(), family)[2].isfinite().all()
    assert ("NEFTune" in str(packing.explain(model))) == ("mistral" in file)
