"""Python runs this first in each process of the job. It uses only the standard library, and old Pythons can read it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import json
import os
import re
import sys
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
LIBRARY = os.path.dirname(os.path.dirname(HERE))
OLDEST = {"Python": (3, 11), "torch": (2, 8), "transformers": (5, 6)}


def refuse(folder: str, reason: str) -> None:
    with open(os.path.join(folder, "refusal"), "w", encoding="utf-8") as file:
        file.write(reason)
    os._exit(2)


def require_version(folder: str, name: str, version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        refuse(folder, f"The job has {name} {version}, and this needs {oldest} or newer. Upgrade it there.")


def library_name() -> str:
    """The job may have this very library, or something else that is called `packing`, or nothing."""
    theirs = importlib.util.find_spec("packing")
    init = os.path.join(LIBRARY, "__init__.py")
    if theirs and theirs.origin and os.path.exists(theirs.origin) and os.path.samefile(theirs.origin, init):
        return "packing"
    name = "attached_packing"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, init)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return name


class AfterImports:
    """A finder that lets the others do the work, and steps in once each of three modules has run."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request, self.waiting_for = request, {"torch", "transformers", "transformers.trainer"}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting_for:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_step_in(module: Any) -> None:
                run(module)
                self.waiting_for.discard(name)
                self.step_in(name, sys.modules[name])

            spec.loader.exec_module = run_and_step_in
        return spec

    def step_in(self, name: str, module: Any) -> None:
        folder = self.request["folder"]
        require_version(folder, "Python", sys.version.split()[0])
        if name in OLDEST:
            require_version(folder, name, module.__version__)
        if name == "torch" and importlib.util.find_spec("transformers") is None:
            refuse(folder, "The job's environment has no transformers, which this needs. Install it there.")
        if name != "transformers":
            ours, mode = importlib.import_module(f"{library_name()}.launching.attach"), self.request["mode"]
            if name == "torch":
                getattr(ours, f"{mode}_a_loop")(self.request)
            else:
                getattr(ours, f"{mode}_a_trainer")(module.Trainer, self.request)


def run_the_hidden_one() -> None:
    """This file hides any other of its name, such as Debian's."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def note_failures(folder: str) -> None:
    show = sys.excepthook

    def note(kind: Any, error: BaseException, trace: Any) -> None:
        with contextlib.suppress(OSError), open(os.path.join(folder, "failure"), "x", encoding="utf-8") as file:
            file.write(f"{kind.__name__}: {error}")  # only the first, since a launcher then fails too
        show(kind, error, trace)

    sys.excepthook = note


if __name__ == "sitecustomize" and "PACKING_JOB" in os.environ:
    _request = json.loads(os.environ["PACKING_JOB"])
    sys.meta_path.insert(0, AfterImports(_request))
    note_failures(_request["folder"])
    run_the_hidden_one()
