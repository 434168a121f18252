"""Where models run. A job is a generator, and jobs take turns a step at a time.

So no visitor's work runs inside another's timing, and a long benchmark lets a quick request in between its passes.

Usually the turns are taken on one thread. ZeroGPU differs in two ways. A GPU is leased for one call, which runs in a
fork and counts against the visitor's quota, so only a job that needs one asks for it. And the server's process has
a pretended GPU that breaks training, so all other jobs take their turns in a second process. There, a job's
arguments and all that it yields must pickle.
"""

import multiprocessing
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any, Generic, TypeVar

from packing import lab
from packing.lab import PackingError

from ..server.hosting import on_zero_gpu

T = TypeVar("T")
_TURN_SECONDS = 180
_turn_began = time.monotonic()
_running: dict[str, Generator[Any, None, None]] = {}  # by ticket, in the process that takes the turns
_jobs: dict[tuple[str, str], "Job[Any]"] = {}


class OutOfMemory(PackingError):
    """In place of the device's own error, whose traceback would keep the memory."""

    def __init__(self, message: str = "This ran out of memory. Try a smaller capacity or a smaller model.") -> None:
        super().__init__(message)


class Job(Generic[T]):
    """Model work. Its first argument is the checkpoint that it loads, or None."""

    def __init__(self, function: Callable[..., Iterator[T]], gpu_seconds: Callable[..., int]) -> None:
        @wraps(function)
        def steps(*args: Any) -> Generator[Any, None, None]:
            try:
                _begin_turn()
                for step in function(*args):
                    yield step
                    _begin_turn()
            except PackingError as error:  # ZeroGPU would pass on only the name of a raised error
                yield error
            except Exception as error:
                if not lab.Device.is_out_of_memory(error):  # it imports torch; see _hide_gpu
                    raise
                yield OutOfMemory()

        self.steps, self._gpu_seconds = steps, gpu_seconds
        self._name = function.__module__, function.__qualname__
        _jobs[self._name] = self
        if on_zero_gpu():
            self._leased = import_module("spaces").GPU(duration=gpu_seconds)(steps)

    def run(self, *args: Any, notes: list[str] | None = None) -> Iterator[T]:
        """If the job wanted a GPU and got none, it runs on the CPU, and `notes` gets a sentence that says so."""
        from .admitting import on_disk  # which imports torch; see _hide_gpu

        with on_disk(args[0]):
            for step in self._anywhere(args, [] if notes is None else notes):
                if isinstance(step, PackingError):
                    raise step
                yield step

    def result(self, *args: Any, notes: list[str] | None = None) -> T:
        return last(self.run(*args, notes=notes))

    def start(self, *args: Any) -> None:
        """Run without waiting. Errors are dropped."""
        _turns().submit(_run_whole, self._name, args)

    def _anywhere(self, args: tuple[Any, ...], notes: list[str]) -> Iterator[Any]:
        if on_zero_gpu() and self._gpu_seconds(*args):
            try:
                yield from self._leased(*args)  # it waits in ZeroGPU's queue on the visitor's own thread
                return
            except import_module("gradio").Error as refusal:
                notes.append(f"This ran on the CPU, which is slower, as no GPU could be used ({refusal.title}).")
        yield from self._in_turns(args)

    def _in_turns(self, args: tuple[Any, ...]) -> Iterator[Any]:
        ticket, turns = uuid.uuid4().hex, _turns()
        try:
            while steps := turns.submit(_advance, ticket, self._name, args).result():
                yield from steps
        except BrokenExecutor:  # the system killed the process
            _turns.cache_clear()
            raise OutOfMemory from None
        finally:
            with suppress(RuntimeError):  # the executor is broken or shut down
                turns.submit(_close, ticket)


def model_work(gpu_seconds: Callable[..., int] = lambda *_: 0) -> Callable[[Callable[..., Iterator[T]]], Job[T]]:
    """`gpu_seconds` gets the job's arguments, and says for how long to lease a GPU on ZeroGPU. 0 keeps to the CPU."""
    return lambda function: Job(function, gpu_seconds)


def last(steps: Iterator[T]) -> T:
    return deque(steps, 1)[0]


def stop_if_overdue(*_: Any) -> None:
    """A forward hook for a stranger's model, whose config may ask for any amount of work."""
    if time.monotonic() - _turn_began > _TURN_SECONDS:
        raise PackingError(f"This model kept the server busy for over {_TURN_SECONDS} s. Run the app yourself for it.")


@cache
def _turns() -> Executor:
    if on_zero_gpu():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide_gpu)
    return ThreadPoolExecutor(1, "model")


def _hide_gpu() -> None:
    """Runs in the second process before it imports torch or Gradio, so that ZeroGPU leaves it alone."""
    os.environ["SPACES_ZERO_GPU"] = "false"
    lab.Device.hide_accelerators()
    threading.Thread(target=_exit_with_server, daemon=True).start()


def _exit_with_server() -> None:
    if server := multiprocessing.parent_process():
        server.join()
        os._exit(0)


def _begin_turn() -> None:
    global _turn_began
    _turn_began = time.monotonic()


def _job_named(name: tuple[str, str]) -> Job[Any]:
    if name not in _jobs:
        import_module(name[0])
    return _jobs[name]


def _advance(ticket: str, name: tuple[str, str], args: tuple[Any, ...]) -> list[Any]:
    """The job's next step in a list, or an empty list at its end."""
    if ticket not in _running:
        _running[ticket] = _job_named(name).steps(*args)
    try:
        return [next(_running[ticket])]
    except StopIteration:
        return []


def _close(ticket: str) -> None:
    if ticket in _running:
        _running.pop(ticket).close()


def _run_whole(name: tuple[str, str], args: tuple[Any, ...]) -> None:
    last(_job_named(name).steps(*args))
