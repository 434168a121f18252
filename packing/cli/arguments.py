"""The command line's flags. Choices that live beside torch code are checked there, with the same clear errors."""

import json
import os
import shlex
import shutil
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..core.errors import Remedy
from ..version import __version__

DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LLAMA = "small-llama"
DEVICE_HELP = "auto (default), cpu, or an accelerator as torch names it, such as mps or xpu:1"
_FILE = (
    "JSON Lines, JSON, CSV/TSV, Parquet, Arrow, Excel or text, gzip of one, a saved dataset, or owner/name on the Hub"
)


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="packing", description="Pack examples into rows, and prove that they stay apart.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, **options: Any) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
        sub.add_argument("--trust-remote-code", action="store_true", help="run a checkpoint's own code")
        return sub

    stats = command("stats", "Show a dataset's lengths, its waste, and what packing would gain.")
    stats.add_argument("data", metavar="FILE", help=_FILE)
    stats.add_argument("--capacity", type=_positive, nargs="+", help="default: four powers of two that fit")
    stats.add_argument("--batch-size", type=_positive, default=8, help="examples or rows a batch (default: 8)")
    stats.add_argument("--accumulation", type=_positive, default=1, help="batches an optimiser step (default: 1)")
    stats.add_argument("--pass-capacity", type=_positive, help="as for autopack(trainer) (default: one that suits)")
    stats.add_argument("--max-length", type=_positive, help="your job leaves out longer examples (default: none)")
    stats.add_argument("--grpo", action="store_true", help="your job scores several generated answers to each prompt")
    stats.add_argument("--strategy", default="optimal", help="as for pack")
    stats.add_argument("--overflow", default="drop", help="over capacity: drop (default), truncate or split")
    stats.add_argument("--json", action="store_true")
    stats.add_argument("--workers", type=_few, help="processes that tokenise (default: one for each core)")
    _data_options(stats, f"default: {DEFAULT_TOKENIZER}", ["--data-format", "--format"])
    stats.set_defaults(tokenizer=DEFAULT_TOKENIZER)

    pack = command("pack", "Tokenise and pack a dataset into a folder for datasets.load_from_disk.")
    pack.add_argument("data", metavar="FILE", help=_FILE)
    pack.add_argument("-o", "--output", metavar="DIR", required=True, help="a new or empty folder")
    pack.add_argument("--capacity", type=_positive, default=2048, help="tokens in a row (default: 2048)")
    pack.add_argument("--strategy", default="optimal", help="optimal (default), bfd or sequential")
    pack.add_argument("--overflow", default="error", help="over capacity: error (default), truncate, split or drop")
    pack.add_argument("--seed", type=_seed, default=0, help="chooses which examples share a row; none for no shuffling")
    pack.add_argument("--share-prefixes", action="store_true", help="count the capacity in distinct tokens")
    pack.add_argument("--max-row-tokens", type=_positive, help="repeated tokens included (default: 8 x capacity)")
    pack.add_argument("--keep", action="append", metavar="COLUMN", help="carry a column, such as an id, to the rows")
    pack.add_argument("--workers", type=_few, help="processes that tokenise (default: one for each core)")
    _data_options(pack, "your model's; needed unless the data is tokenised", ["--data-format", "--format"])

    check = command(
        "check",
        "Test a checkpoint and a way of packing for leaks; or, after --, a training command as it is.",
        usage="packing check CHECKPOINT [options]\n       packing check [output options] -- COMMAND ...",
        epilog="Exit code: 0 exact (in a survey, some recipe is), 1 leaks or differs, 2 could not tell.",
    )
    check.add_argument("checkpoint", nargs="?", help="a Hub id or URL, a folder or a PEFT adapter")
    how = check.add_mutually_exclusive_group()
    how.add_argument("--recipe", help="one recipe, such as positions_no_cache; default: survey them all")
    how.add_argument("--collator", metavar="MODULE:NAME", help="your collator: a function, an instance or a class")
    check.add_argument("--forward", metavar="MODULE:NAME", help="your (model, batch) -> output")
    check.add_argument("--config-only", action="store_true", help="read no weights: check a shrunk, random model")
    check.add_argument("--isolate", action="store_true", help="call packing.isolate on the model first")
    check.add_argument("--train", action="store_true", help="check in train mode")
    check.add_argument("--max-length", type=_positive, help="the longest row to probe")
    check.add_argument(
        "--eos-ends-example",
        action=BooleanOptionalAction,
        help="whether a COMMAND's rows are joined examples, or conversations",
    )
    check.add_argument("--data", metavar="FILE", help="also check these examples, which count toward the verdict")
    check.add_argument("--format", choices=["text", "json", "html"], help="default: by the output's extension")
    check.add_argument("--json", dest="format", action="store_const", const="json", help="--format json")
    check.add_argument("-o", "--output", metavar="FILE", help="write the report here, and the text to the screen")
    _model_options(check)
    _data_options(check, "default: that of the checkpoint", ["--data-format"])  # --format is for its report

    run = commands.add_parser(
        "run",
        help="Run a training command, unchanged, under autopack.",
        description="Run a training command, unchanged, under autopack. Output, signals and exit code pass through.",
        usage="packing run [--capacity N] -- COMMAND ...",
        allow_abbrev=False,
    )
    run.add_argument("--capacity", type=_positive, help="as for autopack(trainer); default: by the job's memory")

    bench = command("bench", "Time training steps, padded and packed, on the same examples.")
    bench.add_argument(
        "checkpoint", nargs="?", default=SMALL_LLAMA, help=f"as for check, a config.json, or {SMALL_LLAMA} (default)"
    )
    bench.add_argument("--random-weights", action="store_true", help="build the model from its config alone")
    source = bench.add_mutually_exclusive_group()
    source.add_argument("--data", metavar="FILE", help="time a draw of these examples")
    source.add_argument(
        "--lengths",
        default="gsm8k",
        help="gsm8k (default), skewed, short, uniform:LOW,HIGH, lognormal:MEDIAN,SIGMA, or a CSV of length,count",
    )
    bench.add_argument("--prefix", type=_positive, default=0, help="tokens that a group of examples begins with")
    bench.add_argument("--group", type=_positive, default=8, help="examples that share each --prefix (default: 8)")
    bench.add_argument("--compile", action="store_true", help="put each arm through torch.compile")
    bench.add_argument(
        "--capacity",
        type=_positive,
        help="tokens in a row (default: 2048, or the model's context); for a job, as for autopack(trainer)",
    )
    bench.add_argument("--rows", type=_few, default=2, help="rows' worth of examples (default: 2)")
    bench.add_argument("--batch-size", type=_positive, help="time a job with this many examples a batch, not rows")
    bench.add_argument("--accumulation", type=_positive, help="that job's batches an optimiser step (default: 1)")
    bench.add_argument("--steps", type=_few, default=2, help="that job's steps in a round (default: 2)")
    bench.add_argument("--rounds", type=_few, default=3, help="timed passes of each arm (default: 3)")
    bench.add_argument(
        "--arms", nargs="+", help="default: the six of the app, autopack, the limit, and on a GPU each kernel"
    )
    bench.add_argument("--json", action="store_true")
    _model_options(bench)
    _data_options(bench, "default: that of the checkpoint", ["--data-format"])
    return top


def parse(argv: Sequence[str]) -> Namespace:
    """For `check` and `run`, what follows `--` is the user's own command, in `job`."""
    words, job = list(argv), []
    if words[0] in ("check", "run") and "--" in words:
        words, job = words[: words.index("--")], words[words.index("--") + 1 :]
    if words[0] == "check" and len(job) == 1 and not shutil.which(job[0]) and not os.path.isfile(job[0]):
        words, job = [*words, "--", *job], []  # a checkpoint after the usual end of the options
    return parser().parse_args(words, Namespace(job=job))


def remedy_as_flag(args: Namespace, remedy: Remedy) -> str | None:
    """How to apply a remedy on the command line, or None if the command in `args` has no flag for it."""
    name = "data_format" if remedy.option == "format" else remedy.option
    if name not in args:
        return None
    flag, value = "--" + name.replace("_", "-"), remedy.value
    if value is None or value is True:
        return f"pass {flag}"
    if value is False:
        return f"pass --no-{flag[2:]}"
    if name == "columns":
        value = ",".join(f"{field}={column}" for field, column in value.items())
    return f"pass {flag} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}"


def _model_options(command: ArgumentParser) -> None:
    group = command.add_argument_group("model")
    group.add_argument("--device", default="auto", help=DEVICE_HELP)
    group.add_argument("--dtype", default="auto", help="auto, float32, bfloat16 or float16")
    group.add_argument("--attention", help="transformers' attn_implementation, such as sdpa or flash_attention_2")


def _data_options(command: ArgumentParser, tokenizer_help: str, format_flags: list[str]) -> None:
    group = command.add_argument_group("reading and tokenising")
    group.add_argument("--tokenizer", help=tokenizer_help)
    group.add_argument("--columns", action="append", default=[], metavar="FIELD=COLUMN", help="question=q,answer=a")
    group.add_argument(*format_flags, help="jsonl, json, csv, tsv, parquet or text; default: guess from the content")
    group.add_argument("--split", help="of a saved or Hub dataset")
    group.add_argument("--sheet", help="of an Excel workbook (default: the first)")
    group.add_argument(
        "--header-line", type=_line, metavar="N", help="the line that names a table's columns; 0 for none"
    )
    group.add_argument("--control-tokens", help="encode typed ones as text or tokens (default: text in conversations)")
    group.add_argument("--encoding", help="if not UTF-8, UTF-16 or Windows-1252")
    group.add_argument("--paragraphs", action="store_true", help="in plain text, blank lines separate examples")
    group.add_argument(
        "--chat", action=BooleanOptionalAction, help="put prompts and completions through the chat template"
    )
    group.add_argument("--chat-template", metavar="FILE", help="a Jinja template to use in place of the tokenizer's")
    group.add_argument("--chat-template-kwargs", type=_json_object, metavar="JSON", help="the template's variables")
    group.add_argument(
        "--per-turn", action=BooleanOptionalAction, help="an example for each turn whose history is rewritten"
    )
    group.add_argument("--answers", help="of preference pairs and labelled answers: chosen, rejected or both")
    command.set_defaults(keep=[])


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"""must be a JSON object, such as '{{"enable_thinking": false}}', not {text!r}""")
    return value


def _whole_number(least: int, most: int, text: str) -> int:
    if not (text.isdecimal() and len(text) < 30 and least <= int(text) <= most):
        raise ArgumentTypeError(f"must be a whole number from {least} up to {most:,}, not {text!r:.40}")
    return int(text)


_positive = partial(_whole_number, 1, 2**31 - 1)
_few = partial(_whole_number, 1, 4096)
_line = partial(_whole_number, 0, 2**31 - 1)


def _seed(text: str) -> int | None:
    return None if text == "none" else _whole_number(0, 2**63 - 1, text)
