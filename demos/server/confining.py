"""Running what a stranger's files steer in a child process, with limits on time, memory and output.

A chat template can loop for ever, a tokenizer can multiply its text, and a config can ask for a billion layers.
Each call gets a new child. It is forked from a process that has the libraries loaded, so it starts at once.
"""

import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil

from packing.lab import PackingError, brief

from .hosting import MB

T = TypeVar("T")
_PRELOADED = ["packing.lab.examples", "packing.lab.files", "transformers.modeling_utils"]
_PRELOADED += ["transformers.models.auto.tokenization_auto"]
_AT_ONCE = threading.Semaphore(2)


@dataclass(frozen=True)
class Limits:
    seconds: float = 30
    memory: int = 2048 * MB  # on top of what the libraries take
    output: int = 96 * MB
    hides_tokens: bool = True  # of the owner, in the environment


def confined(what: str, function: Callable[[], T], limits: Limits) -> T:
    """`what` is the subject of a refusal's sentence. The function and its result must pickle.

    Take the function from `packing.lab`: for one of the app's, each child would spend seconds importing Gradio.
    """
    receiver, sender = _context().Pipe(duplex=False)
    child = _context().Process(target=_answer, args=(what, function, limits, sender), daemon=True)
    with _AT_ONCE, receiver:
        child.start()
        sender.close()  # so that the pipe ends when the child does
        try:
            if not receiver.poll(limits.seconds):
                raise PackingError(
                    f"{what} took over {limits.seconds:.0f} s, and was stopped. If the server is busy, try again."
                )
            answer = pickle.loads(receiver.recv_bytes())
        except EOFError:
            answer = _out_of_memory(what, limits)
        finally:
            child.kill()
            child.join()
    if isinstance(answer, PackingError):
        raise answer
    return answer


@cache
def _context() -> Any:
    try:
        context = multiprocessing.get_context("forkserver")
    except ValueError:  # Windows
        return multiprocessing.get_context("spawn")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _answer(what: str, function: Callable[[], Any], limits: Limits, sender: Connection) -> None:
    for name in [name for name in os.environ if name.endswith("TOKEN") and limits.hides_tokens]:
        del os.environ[name]
    with suppress(ImportError, ValueError):  # where memory cannot be limited, no stranger is served
        import resource

        used = psutil.Process().memory_info()
        most = getattr(used, "data", used.rss) + limits.memory
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    try:
        answer = pickle.dumps(function())
        if len(answer) > limits.output:
            raise PackingError(f"{what} makes over {limits.output // MB:,} MB, far more than a real one would.")
    except MemoryError:
        answer = pickle.dumps(_out_of_memory(what, limits))
    except BaseException as error:  # a tokenizer's panic in Rust is no Exception
        said = error.message if isinstance(error, PackingError) else f"{what} fails ({brief(error)})."
        answer = pickle.dumps(PackingError(said))
    sender.send_bytes(answer)


def _out_of_memory(what: str, limits: Limits) -> PackingError:
    return PackingError(f"{what} took over {limits.memory // MB:,} MB of memory, and was stopped.")
