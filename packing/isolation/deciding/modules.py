"""Finding out, module by module, which must run once per segment.

One short packed row goes through the model. As each module returns, innermost first, it runs again on the same
inputs one segment at a time, and must agree. It also runs with NaN in some segments. NaN spreads along any path
between tokens, even one whose weight is zero today or lost in bf16 noise. A module that fails either test is cut.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.state import preserved, set_training
from ...models.trees import map_leaves, tensors
from ...reference import Answer, OtherRounding, judge_lazily, reruns, token_errors
from ...segments import Segments
from ..patch import Patch
from ..policy import EACH_EXAMPLE, Cut
from ..running.call import Row, UnsupportedOnPackedRow
from ..running.per_segment import run_per_segment
from ..running.scopes import current_row
from .axes import learn_axes
from .watch import RowWatch


@dataclass
class ModuleTrials:
    """The trials of all the modules of a model, on one row. Their result is `cuts`."""

    segments: Segments
    poisoned: Tensor  # for each token, whether it is in a segment that gets NaN
    experts: bool
    cuts: dict[nn.Module, Cut] = field(default_factory=dict)
    mixes_visibly: set[nn.Module] = field(default_factory=set)  # ordinary values show the mixing too, not only NaN
    judging: bool = False  # a module is being run again, so those inside it are not on trial

    def find_cuts(self, body: nn.Module, run_row: Callable[[], Any]) -> None:
        _run_with([_Trial(module, self) for module in body.modules() if _gets_a_trial(module, body)], run_row)
        for module, cut in list(self.cuts.items()):  # inner modules come first; a cut around one replaces its own
            inside = [inner for inner in module.modules() if inner is not module and inner in self.cuts]
            remembers_length = [self.cuts.pop(inner).remembers_length for inner in inside]
            self.cuts[module] = replace(cut, remembers_length=cut.remembers_length or any(remembers_length))

    def find_boundary_kernels(self, run_row: Callable[[], Any]) -> None:
        """Mark the cut modules that keep examples apart by themselves when `run_row` passes them the boundaries."""
        _run_with([_BoundaryTrial(module, self) for module in self.cuts], run_row)


def _gets_a_trial(module: nn.Module, body: nn.Module) -> bool:
    """torch's own layers are not tried. If one of them mixes tokens, the module that calls it is cut."""
    stock = type(module).__module__.startswith(("torch.", "transformers.activations"))
    sharded_layer = type(module).__name__.startswith("FSDP")  # FSDP2 gives a layer a class of torch's
    return module is not body and (sharded_layer or not stock)


def _run_with(patches: list[Any], run_row: Callable[[], Any]) -> None:
    try:
        run_row()
    except Exception:  # whatever stopped the row will stop the verification too, which reports it
        pass
    finally:
        for patch in patches:
            patch.remove()


class _Trial(Patch):
    """Judges its module each time that it is called with the row, until it is cut."""

    def __init__(self, module: nn.Module, trials: ModuleTrials) -> None:
        super().__init__(module)
        self.trials = trials

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        row, trials = current_row(), self.trials
        if row is not None and self.module in trials.cuts:
            return run_per_segment(trials.cuts[self.module], self.__wrapped__, args, kwargs, row)
        takes_row = any(tensor.shape[:2] == (1, trials.segments.total) for tensor in tensors((args, kwargs)).values())
        if row is None or trials.judging or not takes_row:
            return self.__wrapped__(*args, **kwargs)

        inputs = _copy((args, kwargs))
        output, failure = None, None
        try:
            output = self.__wrapped__(*args, **kwargs)  # its inner modules are judged, and mended, in here
        except Exception as error:
            failure = error
        trials.judging = True
        try:
            mended = self._judge(inputs, output, failure, row)
        finally:
            trials.judging = False
        if mended is None and failure:
            raise failure
        return output if mended is None else mended

    def _judge(self, inputs: Any, output: Any, failure: Exception | None, row: Row) -> Any:
        """Cut the module if it needs it and can be cut, and return its corrected output."""
        try:
            with preserved(self.module):
                args, kwargs = _copy(inputs)
                cut, expected = learn_axes(self.__wrapped__, args, kwargs, row)
        except Exception:  # its inputs or outputs do not divide by token
            return None
        if not tensors(expected):
            return None  # if something is wrong here, the module around it will fail in turn

        watch = RowWatch(self.trials.segments)
        if isinstance(failure, UnsupportedOnPackedRow):
            reason = str(failure)
        elif failure:
            reason = "it cannot take a packed row"
        elif self._spreads_nan(inputs, cut, watch):
            reason = "it mixes tokens"
            if self._neighbours_matter(inputs, cut):
                self.trials.mixes_visibly.add(self.module)
        elif watch.reason:
            reason = watch.reason
        elif EACH_EXAMPLE in cut.output_axes.values():
            reason = "it gives one output for each example"
        elif not self._agrees(output, expected, cut, inputs, row):
            reason = "its outputs differ from those of the examples alone"
        else:
            return None

        cut = replace(cut, reason=reason, remembers_length=watch.uses_longest)
        stacked = self._by_segment(replace(cut, can_stack=True), inputs, row)
        self.trials.cuts[self.module] = replace(cut, can_stack=self._agrees(stacked, expected, cut, inputs, row))
        return expected

    def _by_segment(self, cut: Cut, inputs: Any, row: Row) -> Any:
        try:
            with preserved(self.module):
                args, kwargs = _copy(inputs)
                return run_per_segment(cut, self.__wrapped__, args, kwargs, row)
        except Exception:  # None agrees with nothing
            return None

    def _agrees(self, output: Any, expected: Any, cut: Cut, inputs: Any, row: Row) -> bool:
        @cache
        def rerun(seed: int) -> dict[Any, Tensor]:
            with OtherRounding(seed):
                return tensors(self._by_segment(cut, inputs, row))

        def noise(path: Any, wanted: Tensor, axis: int, seed: int) -> np.ndarray:
            other = rerun(seed).get(path, wanted)
            if other.is_floating_point():  # add one rounding step, as a module with no matrix product shows no noise
                other = other * (1 + torch.finfo(other.dtype).eps)
            return token_errors(other.movedim(axis, 0), wanted.movedim(axis, 0))

        found = tensors(output)
        for path, wanted in tensors(expected).items():
            if path not in found or found[path].shape != wanted.shape:
                return False
            if torch.equal(found[path], wanted):
                continue
            axis = max(cut.output_axes.get(path) or 0, 0)
            errors = token_errors(found[path].movedim(axis, 0), wanted.movedim(axis, 0))
            noises = reruns(partial(noise, path, wanted, axis), self.trials.experts)
            if judge_lazily(errors, *noises).answer is Answer.DIFFERENT:
                return False
        return True

    def _spreads_nan(self, inputs: Any, cut: Cut, watch: RowWatch) -> bool:
        with preserved(self.module):
            set_training(self.module, True)  # batch statistics mix tokens only in training
            try:
                with watch:
                    clean = self._clean_outputs(inputs, cut, lambda values: values * torch.nan)
            except Exception:  # it could not be shown to be safe, so it is cut
                return True
        return any(tensor.isnan().any() for tensor in clean)

    def _neighbours_matter(self, inputs: Any, cut: Cut) -> bool:
        """Whether other finite values in some segments change a single bit of the others' outputs."""
        try:
            with preserved(self.module):
                before = self._clean_outputs(inputs, cut, lambda values: values)
                after = self._clean_outputs(inputs, cut, lambda values: values.flip(0) * -2)
        except Exception:
            return True
        return not all(map(torch.equal, before, after))

    def _clean_outputs(self, inputs: Any, cut: Cut, poison: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Run the module with `poison` applied to some segments, and return its outputs for the others."""
        poisoned = self.trials.poisoned
        args, kwargs = inputs = _copy(inputs)
        for path, tensor in tensors(inputs).items():
            if (axis := cut.input_axes.get(path)) is not None and tensor.is_floating_point():
                by_token = tensor.movedim(axis, 0)
                by_token[poisoned] = poison(by_token[poisoned])
        clean = []
        for path, tensor in tensors(self.__wrapped__(*args, **kwargs)).items():
            axis = cut.output_axes.get(path)
            if axis is not None and axis != EACH_EXAMPLE and tensor.shape[axis] == len(poisoned):
                clean.append(tensor.movedim(axis, 0)[~poisoned])
        return clean


class _BoundaryTrial(_Trial):
    """Judges whether a cut module does as well with the boundaries and no cut."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        row, cut = current_row(), self.trials.cuts[self.module]
        if row is None:
            return self.__wrapped__(*args, **kwargs)
        inputs = _copy((args, kwargs))
        expected = run_per_segment(cut, self.__wrapped__, _copy(args), _copy(kwargs), row)
        try:
            output = self.__wrapped__(*args, **kwargs)
        except Exception:  # the kernel is missing
            return expected
        watch = RowWatch(self.trials.segments)
        isolates = not self._spreads_nan(inputs, cut, watch)
        # A GPU kernel may load a whole tile and multiply the part past a boundary by 0, which lets NaN through.
        if not isolates and self.module in self.trials.mixes_visibly:
            isolates = not self._neighbours_matter(inputs, cut)
        is_exact = isolates and not watch.reason and self._agrees(output, expected, cut, inputs, row)
        self.trials.cuts[self.module] = replace(cut, takes_boundaries=is_exact)
        return expected


def _copy(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)
