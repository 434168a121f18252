"""`packing check`."""

import inspect
import os
import pkgutil
import runpy
import sys
from argparse import Namespace
from functools import cache
from pathlib import Path
from typing import Any

from ..detector import check, render, survey
from ..detector.report import as_text, overall
from ..errors import PackingError, brief, require_choice
from ..isolation import isolate
from ..models.checkpoints import load_tokenizer
from ..recipes import RECIPES
from .inputs import examples_of, features_of, model_of, say

EXIT_CODES = {"exact": 0, "leaks": 1, "differs": 1, "inconclusive": 2}
_run_script_once = cache(runpy.run_path)  # --collator and --forward may name the same file
_RENDER = {"text": as_text, "json": render.as_json, "html": render.as_html}


def run(args: Namespace) -> int:
    if args.recipe:
        require_choice("recipe", args.recipe, RECIPES)
    if args.recipe and args.forward:
        raise PackingError("A recipe has its own forward call. Use --forward with --collator, or alone.")
    if args.output and not Path(args.output).parent.is_dir():
        raise PackingError(f"The folder for {args.output} does not exist. Create it first.")
    tokenizer = args.tokenizer or args.checkpoint
    collate = _collator(args, tokenizer) if args.collator else None
    forward = _imported(args.forward) if args.forward else None
    features = list(features_of(examples_of(args)[:16], args, tokenizer)) if args.data else None
    model = model_of(args).train(args.train)
    if args.isolate:
        isolate(model)

    options: dict[str, Any] = {"features": features, "max_length": args.max_length, "on_progress": say}
    if collate or forward:
        reports = {args.collator or args.forward: check(model, collate, forward, **options)}
    else:
        reports = survey(model, recipes=[args.recipe] if args.recipe else None, **options)

    suffix = Path(args.output or "").suffix.lower().lstrip(".")
    by_suffix = suffix if suffix in _RENDER else "text"
    written = _RENDER[args.format or by_suffix](reports)
    if args.output:
        Path(args.output).write_text(written + "\n", encoding="utf-8")
    print(as_text(reports) if args.output else written)
    return EXIT_CODES[overall(reports)]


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
