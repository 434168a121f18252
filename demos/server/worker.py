"""All model work takes turns on one thread, so that no visitor's work runs inside another's timing.

A job is a generator, and a turn is one step of it: a long benchmark lets a quick request in between its passes.
On ZeroGPU the job runs in a forked process, so its arguments and all that it yields must pickle.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from packing import PackingError

from .hosting import on_zero_gpu

P = ParamSpec("P")
T = TypeVar("T")
THREAD = ThreadPoolExecutor(1, "model")
_TURN_SECONDS = 180
_turn_began = [time.monotonic()]
_DONE = object()


def in_turns(job: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
    @wraps(job)
    def run(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        steps: Any = job(*args, **kwargs)
        try:
            while True:
                # The context holds the request, by which ZeroGPU knows whose quota to use.
                step: Any = THREAD.submit(copy_context().run, partial(next, steps, _DONE)).result()
                if isinstance(step, PackingError):
                    raise step
                if step is _DONE:
                    return
                yield step
        finally:
            THREAD.submit(steps.close)

    return run


def model_work(gpu_seconds: int) -> Callable[[Callable[P, Iterator[T]]], Callable[P, Iterator[T]]]:
    """`in_turns`, with a GPU for that long on ZeroGPU."""

    def decorate(job: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
        @wraps(job)
        def steps(*args: P.args, **kwargs: P.kwargs) -> Iterator[Any]:
            try:
                _turn_began[0] = time.monotonic()
                for step in job(*args, **kwargs):
                    yield step
                    _turn_began[0] = time.monotonic()
            except PackingError as error:  # raised in a fork, it would lose its message
                yield PackingError(str(error))

        return in_turns(import_module("spaces").GPU(duration=gpu_seconds)(steps) if on_zero_gpu() else steps)

    return decorate


def last(steps: Iterator[T]) -> T:
    return deque(steps, 1)[0]


def stop_if_overdue(*_: Any) -> None:
    """A forward hook for a stranger's model, whose config may ask for any amount of work."""
    if time.monotonic() - _turn_began[0] > _TURN_SECONDS:
        raise PackingError(f"This model kept the server busy for over {_TURN_SECONDS} s. Run the app yourself for it.")
