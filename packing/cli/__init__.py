"""The `packing` command. Each subcommand's module is imported only when it runs, so `--help` is instant."""

import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

from ..core.errors import PackingError, PackingWarning, Wording, brief, printable
from .arguments import parse, remedy_as_flag

FAILED = 2  # never 1, which `check` keeps for a fault that it found


def main(argv: Sequence[str] | None = None) -> int:
    args = parse((sys.argv[1:] if argv is None else argv) or ["--help"])
    wording = partial(remedy_as_flag, args)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up runs
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", PackingWarning)
            warnings.showwarning = partial(_show, "warning", wording)
            if args.command == "run":
                return import_module("..launching.command", __name__).run_command(args.job, args.capacity)
            return import_module(f".{args.command}", __name__).run(args)
    except (PackingError, OSError) as error:
        _show("error", wording, error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        _show_failure(error)
    finally:
        signal.signal(signal.SIGTERM, before)
    return FAILED


def _show_failure(error: Exception) -> None:
    from ..models.devices import is_out_of_memory

    if is_out_of_memory(error):
        print(f"error: There is too little memory for this ({brief(error)}). Ask for smaller sizes.", file=sys.stderr)
    else:
        print(printable(traceback.format_exc()), file=sys.stderr)


def _show(kind: str, wording: Wording, problem: Exception, *_: Any, **__: Any) -> None:
    text = problem.message.worded(wording) if isinstance(problem, PackingError | PackingWarning) else problem
    print(printable(f"{kind}: {text}"), file=sys.stderr)
