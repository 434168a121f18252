"""Finding out, by experiment on the model itself, which modules must run once per segment.

One short packed row goes through the model. As each module returns, innermost first, it is run again on
the same inputs one segment at a time, and must agree. It is also run with NaN in some segments, which
spreads along any path between tokens, even one whose weight is zero today or lost in bf16 noise. A module
that fails is cut. Last, the whole model is compared with each example run alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batch import collate, to_device
from ..errors import PackingError, brief, warn
from ..models.properties import input_device, ordinary_tokens, uses_tf32
from ..models.state import preserved, set_training, undisturbed
from ..segments import Segments
from .context import Call, NeedsWholeSegments, current
from .cutting import Cut
from .patches import Entry, Isolation, PerSegment, slow_but_exact
from .trees import map_leaves, tensors
from .watch import RowWatch

_POISONED = (0, 1, 4)  # segments that carry NaN; the clean ones have such neighbours on both sides


class CannotRun(PackingError):
    """The model does not work even unpacked, at least on this device."""


def examine(isolation: Isolation) -> None:
    """Set the model up in the fastest way that passes the probe, or raise."""
    model = isolation.model
    device = input_device(model)
    isolation.probing = True
    try:
        with undisturbed(model), torch.no_grad():
            set_training(model, False)
            try:
                with torch.autocast(device.type, enabled=False):
                    problem = _Probe(isolation, device).settle()
            except CannotRun:  # flash attention over fp32 weights works only under autocast
                with torch.autocast(device.type):
                    problem = _Probe(isolation, device).settle()
    finally:
        isolation.probing = isolation.last_call_packed = False
    if problem:
        raise PackingError(
            f"{type(model).__name__} cannot be packed exactly, even with its layers run once per example: "
            f"{problem}. Train it on padded batches."
        )
    isolation.examined_on = next(model.parameters()).device.type
    if isolation.fallback:
        warn(slow_but_exact(isolation))


class _Probe:
    def __init__(self, isolation: Isolation, device: torch.device) -> None:
        self.isolation, self.model, self.device = isolation, isolation.model, device
        # A prime length that is no dimension of any weight tells the token axis from all the others.
        taken = {size for parameter in self.model.parameters() for size in parameter.shape}
        total = next(n for n in count(23) if n not in taken and all(n % d for d in range(2, n)))
        self.segments = Segments([2, 1, total - 8, 2, 1, 2])
        self.poisoned = torch.from_numpy(np.isin(self.segments.segment_ids, _POISONED))
        pool = np.random.default_rng(0).permutation(ordinary_tokens(self.model))
        self.poison_ids = torch.from_numpy(pool[: len(pool) // 2])
        ids = np.where(self.poisoned, np.resize(self.poison_ids, total), np.resize(pool[len(pool) // 2 :], total))
        self.examples = [{"input_ids": ids[place]} for place in self.segments.slices]
        half = any(p.is_floating_point() and p.element_size() < 4 for p in self.model.parameters())
        self.coarse = half or uses_tf32(device) or torch.is_autocast_enabled(device.type)
        self.judging = False

    def settle(self) -> str | None:
        """Leave the best set-up in place. Returns what is wrong if there is none."""
        isolation = self.isolation
        self._apply({}, pass_boundaries=False)
        try:
            rows = [torch.from_numpy(example["input_ids"])[None].to(self.device) for example in self.examples]
            self.alone = [_scores(self.model(input_ids=row, use_cache=False))[0] for row in rows]
        except Exception as error:
            raise CannotRun(
                f"The model fails on a plain {self.device} input ({brief(error)}). Move it to where it can run."
            ) from error

        cuts = self._search(pass_boundaries=False)
        options = [(cuts, False)]
        if cuts and len(fewer := self._search(pass_boundaries=True)) < len(cuts):
            options.insert(0, (fewer, True))  # some layers take boundaries in a kernel of their own
        isolation.alone = Cut(rewind=any(cut.rewind for cut in cuts.values()))
        for option in options:
            self._apply(*option)
            if (problem := self._verify()) is None:
                return None
        for stack in (True, False):
            self._apply({}, pass_boundaries=False)
            isolation.fallback, isolation.alone.stack = problem, stack
            if (remaining := self._verify()) is None:
                return None
        return remaining

    def _apply(self, cuts: dict[nn.Module, Cut], pass_boundaries: bool) -> None:
        isolation = self.isolation
        isolation.pass_boundaries, isolation.fallback = pass_boundaries, None
        for patch in [patch for patch in isolation.patches if isinstance(patch, PerSegment)]:
            patch.cut = None
            patch.remove()
        for module, cut in cuts.items():
            PerSegment(module, isolation).cut = cut

    def _search(self, pass_boundaries: bool) -> dict[nn.Module, Cut]:
        self._apply({}, pass_boundaries)
        body = next(p.module for p in self.isolation.patches if isinstance(p, Entry) and p.is_body)
        trials = [_Trial(m, self) for m in body.modules() if m is not body and not _is_stock_layer(m)]
        try:
            self._run(self.examples)
        except Exception:  # whatever stopped it will stop `_verify` too, which reports it
            pass
        finally:
            for trial in trials:
                trial.remove()
        cuts = {trial.module: trial.cut for trial in trials if trial.cut}
        for module, cut in list(cuts.items()):
            for inner in [m for m in module.modules() if m is not module and m in cuts]:
                cut.rewind |= cuts.pop(inner).rewind
        return cuts

    def _run(self, examples: list[dict[str, Any]], rows: int = 1) -> Tensor:
        batch = to_device(collate(examples), self.device)
        ids = batch["input_ids"].view(rows, -1)
        with preserved(self.model):
            return _scores(self.model(input_ids=ids, cu_seq_lens_q=batch["cu_seq_lens_q"])).flatten(0, 1)

    def _verify(self) -> str | None:
        """What still tells the packed model from the examples alone, if anything."""
        planned = self.isolation.fallback
        watch = RowWatch(self.segments)
        try:
            for order, rows in ((range(len(self.examples)), 1), ((0, 1, 4, 3), 2)):
                packed = self._run([self.examples[index] for index in order], rows)
                if self.isolation.fallback != planned:
                    return self.isolation.fallback
                errors = _token_errors(packed, torch.cat([self.alone[index] for index in order]), 0)
                if not (errors.median() <= 0.25 if self.coarse else errors.max() <= 2e-3):
                    return "its outputs differ from those of the examples alone"
            with self._poisoned_embeddings(), watch:
                clean = self._run(self.examples)[~self.poisoned]
        except Exception as error:  # the model's own code, on inputs that it was not written for
            return f"it fails on a packed row ({brief(error)})"
        self.isolation.alone.rewind |= watch.uses_longest
        return "it carries information between tokens outside its layers" if clean.isnan().any() else watch.reason

    @contextmanager
    def _poisoned_embeddings(self) -> Iterator[None]:
        def poison(_: nn.Module, args: tuple, output: Tensor) -> Tensor:
            hit = torch.isin(args[0], self.poison_ids.to(args[0].device)).to(output.device)
            return output.masked_fill(hit[..., None], torch.nan)

        with self.model.get_input_embeddings().register_forward_hook(poison):
            yield

    def agree(self, output: Any, expected: Any, cut: Cut) -> bool:
        found = tensors(output)
        for path, wanted in tensors(expected).items():
            if path not in found or found[path].shape != wanted.shape:
                return False
            errors = _token_errors(found[path], wanted, cut.output_axes.get(path) or 0)
            # In half precision a near tie can send a token or two to another expert.
            if (~(errors <= (5e-2 if self.coarse else 2e-4))).sum() > (3 if self.coarse else 0):
                return False
        return True


class _Trial(PerSegment):
    """Judges its module the first time that it is called with the row."""

    def __init__(self, module: nn.Module, probe: _Probe) -> None:
        super().__init__(module, probe.isolation)
        self.probe = probe

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, probe = current(), self.probe
        by_token = any(t.shape[:2] == (1, probe.segments.total) for t in tensors((args, kwargs)).values())
        if call is None or call.in_segment or probe.judging or self.cut or not by_token:
            return super().__call__(*args, **kwargs)
        inputs = _copy((args, kwargs))
        output, failure = None, None
        try:
            output = self.__wrapped__(*args, **kwargs)  # its inner modules are judged, and mended, in here
        except Exception as error:
            failure = error
        probe.judging = True
        try:
            mended = self._judge(inputs, output, failure, call)
        finally:
            probe.judging = False
        if mended is None and failure:
            raise failure
        return output if mended is None else mended

    def _judge(self, inputs: Any, output: Any, failure: Exception | None, call: Call) -> Any:
        """Cut the module if it needs it and can be cut, and return its corrected output."""
        cut = Cut(learning=True)
        expected = self._by_segment(cut, inputs, call)
        if not tensors(expected):
            return None  # if something is wrong here, the module around it will fail in turn
        cut.learning = False
        watch = RowWatch(self.probe.segments)
        if failure:
            known = isinstance(failure, NeedsWholeSegments)
            cut.reason = str(failure) if known else "it cannot take a packed row"
        else:
            mixes = self._spreads_nan(inputs, cut, watch)
            differs = not self.probe.agree(output, expected, cut)
            cut.reason = "it mixes tokens" if mixes else watch.reason or "it differs from alone" * differs
        if not cut.reason:
            return None
        cut.rewind = watch.uses_longest
        stacked = replace(cut, stack=True)
        self.cut = stacked if self.probe.agree(self._by_segment(stacked, inputs, call), expected, cut) else cut
        return expected

    def _by_segment(self, cut: Cut, inputs: Any, call: Call) -> Any:
        try:
            with preserved(self.module):
                args, kwargs = _copy(inputs)
                return cut.run(self.__wrapped__, args, kwargs, call)
        except Exception:  # its inputs or outputs do not divide by token
            return None

    def _spreads_nan(self, inputs: Any, cut: Cut, watch: RowWatch) -> bool:
        poisoned = self.probe.poisoned
        args, kwargs = inputs = _copy(inputs)
        for path, tensor in tensors(inputs).items():
            if (axis := cut.input_axes.get(path)) is not None and tensor.is_floating_point():
                tensor.movedim(axis, 0)[poisoned] = torch.nan
        with preserved(self.module):
            set_training(self.module, True)  # batch statistics mix tokens only in training
            try:
                with watch:
                    output = self.__wrapped__(*args, **kwargs)
            except Exception:  # it cannot be cleared, so it is cut
                return True
        return any(
            tensor.movedim(axis, 0)[~poisoned].isnan().any()
            for path, tensor in tensors(output).items()
            if (axis := cut.output_axes.get(path)) is not None and tensor.shape[axis] == len(poisoned)
        )


def _is_stock_layer(module: nn.Module) -> bool:
    """torch's own layers get no trial. If one mixes tokens, the module that calls it is cut."""
    return type(module).__module__.startswith(("torch.", "transformers.activations"))


def _scores(output: Any) -> Tensor:
    """Logits, or the last hidden states of a model without a head: (B, T, ...)."""
    scores = output["logits"] if isinstance(output, dict) and "logits" in output else output[0]  # aux_loss may lead
    if scores.ndim < 3:
        raise PackingError("it gives one output per row, not per token; only language models can be packed")
    return scores


def _copy(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)


def _token_errors(found: Tensor, wanted: Tensor, axis: int) -> Tensor:
    """Each token's error, relative to the size of its own values or of a typical token's."""
    found, wanted = (torch.view_as_real(t) if t.is_complex() else t for t in (found, wanted))
    found, wanted = (t.movedim(axis, 0).reshape(t.shape[axis], -1).float().cpu() for t in (found, wanted))
    gap = torch.where(found == wanted, 0, found - wanted).norm(dim=1)  # equal infinities agree
    size = wanted.where(wanted.abs() < 1e30, 0).norm(dim=1)
    return gap / size.clamp(min=max(float(size.median()), 1e-20))
