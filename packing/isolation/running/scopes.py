"""Where in an isolated model a thread is. Its *scope* is one of these:

- a `Call`: in the model's outer part, before or after its body;
- a `Row`: in the body, on a packed row;
- `Passthrough`: in a part that runs as if the model were not isolated;
- None: outside the model.

A call keeps nothing of its own on the model, so several threads can be in the model at once.

Gradient checkpointing runs layers again in the backward pass, when the call is over. Autograd numbers its nodes as it
makes them, so the number of the node that it is working on tells which row those layers had. That holds for anyone's
checkpointing.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...models import internals
from .call import Call, Passthrough, Row

Scope = Call | Row | Passthrough | None

_thread = threading.local()


def entered_scope() -> Scope:
    """The scope that this thread has entered itself."""
    return getattr(_thread, "scope", None)


def current_scope() -> Scope:
    """The same, or in a backward pass the scope of what is being recomputed."""
    scope = getattr(_thread, "scope", None)
    if scope is None and not torch.compiler.is_compiling() and _backward_passes:
        return _recomputed_scope()
    return scope


def current_row() -> Row | None:
    scope = current_scope()
    return scope if isinstance(scope, Row) else None


@torch.compiler.disable
def switch(scope: Scope) -> Scope:
    """Put this thread in `scope`, and return the one that it was in."""
    previous = entered_scope()
    _thread.scope = scope
    return previous


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    previous = switch(scope)
    try:
        yield
    finally:
        switch(previous)


class _BackwardPass:
    """The packed rows that one backward pass has reached."""

    def __init__(self) -> None:
        self.scopes: list[tuple[range, Scope]] = []  # by the numbers of their nodes; an inner one comes first
        self.latest: dict[int, Scope] = {}  # for each thread, the scope that it last recomputed in

    def __call__(self) -> None:
        """Autograd holds this object as a callback, and so lets go of it when the pass ends or fails."""


_backward_passes: WeakValueDictionary[int, _BackwardPass] = WeakValueDictionary()


def follow_into_backward(outputs: Iterable[Tensor], row: Row, nodes: range) -> None:
    """`nodes` are the numbers that autograd gave out while the body ran on `row`."""
    scopes: list[tuple[range, Scope]] = [(part, Passthrough(row.isolation)) for part in row.per_segment_nodes]
    scopes.append((nodes, row))

    def note(_: Tensor) -> None:
        number = internals.backward_pass_id()
        if (backward := _backward_passes.get(number)) is None:
            backward = _backward_passes[number] = _BackwardPass()
            internals.after_this_backward(backward)
        backward.scopes += scopes

    for output in outputs:
        if output.grad_fn is not None:
            output.register_hook(note)


def _recomputed_scope() -> Scope:
    thread, node = threading.get_ident(), internals.current_node_number()
    if node is None:
        return None
    backward = _backward_passes.get(internals.backward_pass_id())
    if backward is None:  # a reentrant checkpoint starts a backward pass of its own, inside the outer one
        return next((outer.latest[thread] for outer in _backward_passes.values() if thread in outer.latest), None)
    backward.latest[thread] = next((scope for nodes, scope in backward.scopes if node in nodes), None)
    return backward.latest[thread]
