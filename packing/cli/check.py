"""`packing check`."""

import inspect
import os
import pkgutil
import re
import runpy
import sys
from argparse import Namespace
from functools import cache
from pathlib import Path
from typing import Any

from ..core.errors import PackingError, brief, printable, require_choice
from ..detector.api import check, survey
from ..detector.report import Report, Reports, as_html, as_json, as_text, overall
from ..isolation.install import isolate
from ..launching.command import check_command
from ..models.checkpoints import explained, load_config, load_tokenizer
from ..models.devices import pick_device, pick_dtype
from ..models.random_models import describe_shrunk, shrunk_model
from ..recipes import RECIPES
from .arguments import parse
from .inputs import examples_of, features_of, model_of, say

EXIT_CODES = {"exact": 0, "leaks": 1, "differs": 1, "inconclusive": 2}
_run_script_once = cache(runpy.run_path)  # --collator and --forward may name the same file
_FOR_A_JOB = ("job", "format", "output", "max_length", "eos_ends_example")
_A_REPORT = re.compile(
    rb'"format": "packing-lab/(report|survey)"|name="packing-lab-report"|Weights\s+alone\s+do\s+not\s+show'
)
_RENDER = {"text": as_text, "json": as_json, "html": as_html}


def run(args: Namespace) -> int:
    if args.output and not Path(args.output).parent.is_dir():
        raise PackingError(f"The folder for {args.output} does not exist. Create it first.")
    if args.output:
        _require_no_input(Path(args.output))
    reports = _of_job(args) if args.job else _of_checkpoint(args)
    suffix = Path(args.output or "").suffix.lower().lstrip(".")
    by_suffix = suffix if suffix in _RENDER else "text"
    written = _RENDER[args.format or by_suffix](reports)
    if args.output:
        Path(args.output).write_text(written + "\n", encoding="utf-8")
    print(printable(as_text(reports) if args.output else written))
    return EXIT_CODES[overall(reports)]


def _require_no_input(output: Path) -> None:
    """A job or a module may read any file. So the only file that a report may replace is an earlier report."""
    if output.is_dir():
        raise PackingError(f"{output} is a folder. Name a file for the report.")
    if not output.is_file() or not output.stat().st_size:
        return
    with output.open("rb") as file:
        if not _A_REPORT.search(file.read(1 << 20)):
            raise PackingError(f"{output} may be an input, as it is no report. It is not overwritten: name another.")


def _of_job(args: Namespace) -> dict[str, Report]:
    defaults = vars(parse(["check"]))
    given = [name for name, value in vars(args).items() if value != defaults[name] and name not in _FOR_A_JOB]
    if given:
        what = "a checkpoint" if given[0] == "checkpoint" else "--" + given[0].replace("_", "-")
        raise PackingError(f"A command brings its own model, data and settings, so {what} does not apply. Remove it.")
    return {"": check_command(args.job, max_length=args.max_length, eos_ends_example=args.eos_ends_example)}


def _of_checkpoint(args: Namespace) -> dict[str, Report]:
    if args.checkpoint is None:
        raise PackingError("Name a checkpoint, or put your training command after --: packing check -- python train.py")
    if args.recipe:
        require_choice("recipe", args.recipe, RECIPES)
    if args.recipe and args.forward:
        raise PackingError("A recipe has its own forward call. Use --forward with --collator, or alone.")
    tokenizer = args.tokenizer or args.checkpoint
    collate = _collator(args, tokenizer) if args.collator else None
    forward = _imported(args.forward) if args.forward else None
    features = list(features_of(examples_of(args)[:16], args, tokenizer)) if args.data else None
    model = _shrunk(args) if args.config_only else model_of(args)
    model.train(args.train)
    if args.isolate:
        isolate(model)

    options: dict[str, Any] = {"features": features, "max_length": args.max_length, "on_progress": say}
    if collate or forward:
        reports = {args.collator or args.forward: check(model, collate, forward, **options)}
    else:
        reports = survey(model, recipes=[args.recipe] if args.recipe else None, **options)
    return Reports(reports).with_stand_in(describe_shrunk(model.config) if args.config_only else None)


def _shrunk(args: Namespace) -> Any:
    config, device = load_config(args.checkpoint, trust_remote_code=args.trust_remote_code), pick_device(args.device)
    with explained(args.checkpoint):
        model = shrunk_model(config, bool(args.data or args.collator), args.trust_remote_code)
        if args.attention:
            model.set_attn_implementation(args.attention)
    return model.to(device, pick_dtype(args.dtype.replace("auto", "float32"), device))


def _collator(args: Namespace, tokenizer: str) -> Any:
    found = _imported(args.collator)
    if not inspect.isclass(found):
        return found
    wanted = "tokenizer" in inspect.signature(found).parameters
    given = {"tokenizer": load_tokenizer(tokenizer, trust_remote_code=args.trust_remote_code)} if wanted else {}
    try:
        return found(**given)
    except Exception as error:  # the user's class
        raise PackingError(f"{args.collator} cannot be built ({brief(error)}). Name an instance of it.") from error


def _imported(spec: str) -> Any:
    """`package.module:name`, which may be in the current folder, or `path/to/file.py:name`."""
    module, colon, name = spec.rpartition(":")
    if not (colon and module and name):
        raise PackingError(f"{spec!r} must be MODULE:NAME, such as my_training:collate or train.py:collate.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if module.endswith(".py") else os.getcwd())
    try:
        found = _run_script_once(module)[name] if module.endswith(".py") else pkgutil.resolve_name(spec)
    except Exception as error:  # importing runs the user's code
        raise PackingError(f"{spec} cannot be imported ({brief(error)}). Check the module and the name.") from error
    if not callable(found):
        raise PackingError(f"{spec} is a {type(found).__name__}, which cannot be called.")
    return found
