"""The job's side: stepping in where its training begins. This loads right after torch, so it imports late."""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import distributed, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from ..core.errors import PackingError, warn

PATCHES = ExitStack()  # closing it takes off all that watches for a plain loop


def patch(owner: Any, name: str, replacement: Callable[..., Any], *, stays: bool = False) -> None:
    """`replacement` gets the original first, and then the arguments."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))
    if not stays:
        PATCHES.callback(setattr, owner, name, original)


def around_outermost_calls(context: Callable[[nn.Module], AbstractContextManager]) -> None:
    """Of modules that embed tokens."""
    thread = threading.local()

    def call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(thread, "is_inside", False) or not any(isinstance(each, nn.Embedding) for each in module.modules()):
            return original(module, *args, **kwargs)
        thread.is_inside = True
        try:
            with context(module):
                return original(module, *args, **kwargs)
        finally:
            thread.is_inside = False

    patch(nn.Module, "__call__", call)


# `packing check`: judge the first step, write the report, and go no further.


_REMEMBERED = 8  # calls, and batches; a loader may read a few ahead


def check_a_loop(request: dict[str, Any]) -> None:
    """For a plain loop: watch its loaders and its calls, and take over at its first backward pass."""
    steps: deque[Any] = deque(maxlen=_REMEMBERED)
    drawn: deque[Any] = deque(maxlen=_REMEMBERED)

    @contextmanager
    def record(module: torch.nn.Module) -> Iterator[None]:
        from ..detector.loop import watching

        with watching(module, steps) if torch.is_grad_enabled() else nullcontext():
            yield

    def iterate(original: Callable[..., Any], loader: DataLoader) -> Any:
        from ..detector.loop import watch_loader

        watch_loader(loader, drawn)
        return original(loader)

    def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not steps:
            return original(*args, **kwargs)
        from ..detector.loop import check_loop

        loss = [*args, *kwargs.values()][0]
        loss = loss if torch.is_tensor(loss) else loss[0]
        _finish(request, lambda **options: check_loop(list(steps), loss, list(drawn), **options))

    def too_late(*_: Any) -> NoReturn:
        def refuse(**_: Any) -> NoReturn:
            raise PackingError("The job came to its optimiser's step without calling a model on token ids.")

        _finish(request, refuse)

    around_outermost_calls(record)
    patch(DataLoader, "__iter__", iterate)
    patch(torch.autograd, "backward", backward)
    patch(torch.autograd, "grad", backward)
    patch(torch.amp.GradScaler, "scale", lambda _, __, loss: loss)
    PATCHES.enter_context(sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(too_late))


def check_a_trainer(kind: type, request: dict[str, Any]) -> None:
    """Take over when it asks for its first batches. By then the model is sharded, and on its device."""

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from ..detector.trainer import check_trainer

        PATCHES.close()
        trainer.get_batch_samples = lambda *_: _finish(request, lambda **options: check_trainer(trainer, **options))
        return original(trainer, *args, **kwargs)

    patch(kind, "train", train, stays=True)


def _finish(request: dict[str, Any], check: Callable[..., Any]) -> NoReturn:
    from ..detector.findings import could_not_run
    from ..detector.report import Report

    PATCHES.close()
    is_on_several_ranks = distributed.is_available() and distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if is_on_several_ranks else (0, 1)

    def say(stage: str) -> None:
        if rank == 0:
            print(f"packing: {stage}", file=sys.stderr, flush=True)

    try:
        report = check(**request["options"], on_progress=say)
    except Exception as error:  # the job must not go on to train, whatever has happened
        report = Report(findings=list(could_not_run("run", error).findings))
    on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if is_on_several_ranks else 1
    draft = Path(request["folder"], str(os.getpid()))
    draft.write_text(json.dumps({"rank": rank, "ranks": on_this_machine, "report": report.to_dict()}), "utf-8")
    sys.stdout.flush()
    draft.rename(draft.with_suffix(".json"))
    # Ending would bring down the ranks that are still at work, so wait to be stopped.
    with suppress(ProcessLookupError):
        while True:
            os.kill(request["parent"], 0)
            time.sleep(0.5)
    os._exit(2)


# `packing run`: autopack a Trainer when it trains, or else the models of a loop.


def run_a_loop(request: dict[str, Any]) -> None:
    """A loop's batches cannot be read ahead, so each is packed by itself."""
    seen = set[int]()

    @contextmanager
    def pack(module: torch.nn.Module) -> Iterator[None]:
        from ..models.anatomy import outermost_text_models

        if id(module) not in seen and torch.is_grad_enabled() and outermost_text_models(module):
            seen.add(id(module))
            _autopack(module, request, capacity=None)
        yield

    around_outermost_calls(pack)
    register_optimizer_step_post_hook(lambda *_: PATCHES.close())  # by then it has called all of its models


def run_a_trainer(kind: type, request: dict[str, Any]) -> None:
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from ..steps.api import restore
        from ..steps.trainer import savings_of, training

        PATCHES.close()
        if savings_of(trainer) or not _autopack(trainer, request, request["capacity"]):
            Path(request["folder"], "packed").touch()
            return original(trainer, *args, **kwargs)
        try:
            with training(trainer):
                return original(trainer, *args, **kwargs)
        finally:
            restore(trainer)  # so that what the job saves next needs nothing of ours

    patch(kind, "train", train, stays=True)


def _autopack(what: Any, request: dict[str, Any], capacity: int | None) -> bool:
    from ..steps.api import autopack

    Path(request["folder"], "packed").touch()
    if request["capacity"] and not capacity:
        warn("A capacity is for a Trainer. In a plain loop each batch is packed by itself.")
    try:
        autopack(what, capacity=capacity)
    except PackingError as error:
        warn(f"The job runs as it is, with nothing packed. {error}")
        return False
    return True
