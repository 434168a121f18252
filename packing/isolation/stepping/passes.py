"""One pass of a step through the model's body: forward, perhaps forward again, and backward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch.contents import HostCopies
from ...devices import RandomState, accelerators_of, autocast, autocast_dtype, random_state_kept, send
from ...models import sharding
from ...models.properties import input_device
from ...models.trees import Path, map_leaves, tensors
from ...planning.steps import Pass
from ...segments import Segments
from ..running.body import run_row
from ..running.call import Call, Row, UnsupportedOnPackedRow
from ..running.inputs import Request
from ..running.kept import AttendsTwice, Exchange, Kept, Reading
from .settings import Settings


class Body:
    """The body as the first call of a stream found it, so that a pass can run in the same way at any later time."""

    def __init__(
        self, call: Call, request: Request, options: dict[str, Any], zeros: dict[str, torch.dtype], settings: Settings
    ) -> None:
        """`options` are the body's inputs other than tokens. `zeros` are those that are 0 for each token."""
        self.call = replace(call, inputs={}, host=HostCopies(), step=None)  # without what the head leaves there
        self.request, self._options, self._zeros = request.with_inputs({}), options, zeros
        self.settings = settings
        self.device, self.accelerators = input_device(call.isolation.model), accelerators_of(request.module)
        self._autocast_dtype = autocast_dtype(self.device)
        self.trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in request.module.parameters())
        self._shared_units = sharding.units_shared_with_the_head(request.module) if call.scan.is_sharded else []

    def gather_shared_weights(self) -> None:
        for unit in self._shared_units:
            unit.unshard()

    def run(self, ids: NDArray, segments: Segments, exchange: Exchange | None, with_graph: bool) -> tuple[Row, Any]:
        input_ids = send(torch.from_numpy(ids)[None], self.device)
        zeros = {name: torch.zeros_like(input_ids, dtype=dtype) for name, dtype in self._zeros.items()}
        inputs = {**self._options, **zeros, "input_ids": input_ids, "use_cache": False}
        try:
            with torch.set_grad_enabled(with_graph), autocast(self.device, self._autocast_dtype):
                return run_row(self.call, self.request, inputs, segments, exchange=exchange)
        except AttendsTwice:
            raise UnsupportedOnPackedRow(
                "one of its attention modules runs twice, so its keys cannot be kept"
            ) from None
        finally:
            torch.clear_autocast_cache()  # a weight that was cast for one pass must not link it to another


class PassRun:
    """`places[example]` says for each token which pass computes it, and where. A new run fills in its own tokens."""

    def __init__(
        self,
        planned: Pass,
        examples: Sequence[NDArray],
        places: list[NDArray],
        earlier: Sequence["PassRun"],
        is_trunk: bool,
    ) -> None:
        # The prefixes that it reads come first in the row's tree, as examples of their own.
        reads = [part for part in planned.parts if part.start]
        spans = [(part.example, part.start) for part in reads] + [(part.example, part.end) for part in planned.parts]
        pieces = [examples[example][:end] for example, end in spans] or [examples[0][:1]]
        self.segments = segments = Segments.sharing(pieces)
        read = int((segments.lengths - segments.shared)[: len(reads)].sum())
        self.tokens = segments.distinct - read
        self.ids = np.concatenate(pieces).reshape(segments.total, -1)[segments.distinct_tokens[read:], 0]

        for part, place in zip(planned.parts, segments.slices[len(reads) :], strict=False):
            own = places[part.example][part.start : part.end]
            own[:, 0], own[:, 1] = len(earlier), segments.sources[place][part.start :] - read
        reading = None
        if reads:
            of_prefixes = np.concatenate([places[part.example][: part.start] for part in reads])
            reading = Reading(*of_prefixes[segments.distinct_tokens[:read]].T)
        sources = [earlier[number].exchange for number in (reading.passes if reading else [])]
        kept = [exchange.own for exchange in sources if exchange]
        self.exchange: Exchange | None = Exchange(len(reads), reading, kept, is_trunk) if reads or is_trunk else None

        self.outputs: dict[Path, Kept] = {}
        self.template: Any = None  # the body's output, with only its tensors' numbers of axes
        self.kernels: dict[Any, tuple[str, str]] = {}
        self._graph: dict[Path, Tensor] | None = None
        self._random_state = RandomState([])

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    @property
    def is_finite(self) -> bool:
        values = [kept.value for kept in self.outputs.values() if kept.value is not None]
        return all(bool(value.isfinite().all()) for value in values)

    def forward(self, body: Body, is_live: bool) -> None:
        if body.trains:
            self._random_state = RandomState(body.accelerators)
        output, by_token = self._run(body, with_graph=is_live and body.trains)
        self.template = map_leaves(
            lambda _, leaf: leaf.new_empty([0] * leaf.ndim) if torch.is_tensor(leaf) else leaf, output
        )
        self.outputs = {path: Kept(tensor) for path, tensor in by_token.items()}
        self._graph = by_token if is_live and body.trains else None

    def with_gradients(self, body: Body) -> list[tuple[Tensor, Tensor]]:
        """Its outputs in a graph, each with the gradient that its readers have left. The graph is handed over."""
        graph, self._graph = self._graph, None
        if graph is None:
            with random_state_kept(body.accelerators):
                self._random_state.restore()  # so that dropout draws again what it drew the first time
                _, graph = self._run(body, with_graph=True)
        body.gather_shared_weights()
        pairs: list[tuple[Tensor, Tensor]] = []
        for path, tensor in graph.items():
            gradient = self.outputs[path].take_gradient()
            if gradient is None and not pairs:  # the gradients of its keys and values must still go back
                gradient = torch.zeros_like(tensor)
            if gradient is not None and tensor.requires_grad:
                pairs.append((tensor, gradient))
        return pairs

    def drop_graph(self) -> None:
        self._graph = None

    def drop_outputs(self) -> None:
        for kept in self.outputs.values():
            kept.value = None

    def drop_everything(self) -> None:
        """A loss that the user still holds leads here, and must not hold a prefix's keys and values with it."""
        self.drop_graph()
        self.drop_outputs()
        for kept in self.outputs.values():
            kept.take_gradient()
        if self.exchange is not None:
            self.exchange.own.clear()

    def _run(self, body: Body, with_graph: bool) -> tuple[Any, dict[Path, Tensor]]:
        if self.exchange is not None:
            self.exchange.seen = set()
        row, output = body.run(self.ids, self.segments, self.exchange, with_graph)
        if self.exchange is not None:
            self.exchange.seen = None
        self.kernels = row.kernels
        return output, {path: self._by_token(tensor) for path, tensor in tensors(output).items()}

    def _by_token(self, tensor: Tensor) -> Tensor:
        if tensor.ndim == 3 and tensor.shape[:2] == (1, self.tokens):
            return tensor.squeeze(0)
        if tensor.ndim == 2 and len(tensor) == self.tokens:  # router logits
            return tensor
        raise UnsupportedOnPackedRow("its body has an output that belongs to no single token")
