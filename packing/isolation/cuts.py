"""Finding out, module by module, which must run once per segment.

One short packed row goes through the model. As each module returns, innermost first, it runs again on the same
inputs one segment at a time, and must agree. It also runs with NaN in some segments. NaN spreads along any path
between tokens, even one whose weight is zero today or lost in bf16 noise. A module that fails either test is cut.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.segments import Segments
from ..models.experiments import preserved, set_training
from ..models.tensors import clone_tensors, tensors
from ..reference import Answer
from .call import PackedRow, UnsupportedOnPackedRow, current_row
from .per_segment import Groups, Pieces, join, run_per_segment, token_axis, without_boundaries
from .state import EACH_EXAMPLE, Cut, Patch
from .verify import compare_outputs
from .watch import RowWatch, is_row_index


@dataclass
class CutFinder:
    """Tests all the modules of a model on one probe row. The result is `cuts`."""

    segments: Segments
    poisoned: Tensor  # for each token, whether it is in a segment that gets NaN
    most_reruns: int
    cuts: dict[nn.Module, Cut] = field(default_factory=dict)
    mixes_visibly: set[nn.Module] = field(default_factory=set)  # ordinary values show the mixing too, not only NaN
    is_testing: bool = False  # a module is being run again, so those inside it are not tested

    def find_cuts(self, body: nn.Module, run_row: Callable[[], Any]) -> None:
        _run_with([_ModuleTest(module, self) for module in body.modules() if _is_tested(module, body)], run_row)
        for module, cut in list(self.cuts.items()):  # inner modules come first; a cut around one replaces its own
            inside = [inner for inner in module.modules() if inner is not module and inner in self.cuts]
            remembers_length = [self.cuts.pop(inner).remembers_length for inner in inside]
            self.cuts[module] = replace(cut, remembers_length=cut.remembers_length or any(remembers_length))

    def find_boundary_kernels(self, run_row: Callable[[], Any]) -> None:
        """Mark the cut modules that keep examples apart by themselves when `run_row` passes them the boundaries."""
        _run_with([_BoundaryTest(module, self) for module in self.cuts], run_row)


def _is_tested(module: nn.Module, body: nn.Module) -> bool:
    """torch's own layers are not. If one of them mixes tokens, the module that calls it is cut."""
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


class _ModuleTest(Patch):
    """Stands in for a module's `forward`, and tests the module each time it gets the row, until it is cut."""

    def __init__(self, module: nn.Module, finder: CutFinder) -> None:
        super().__init__(module)
        self.finder = finder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        row, finder = current_row(), self.finder
        if row is not None and self.module in finder.cuts:
            return run_per_segment(finder.cuts[self.module], self.__wrapped__, args, kwargs, row)
        takes_row = any(tensor.shape[:2] == (1, finder.segments.total) for tensor in tensors((args, kwargs)).values())
        if row is None or finder.is_testing or not takes_row:
            return self.__wrapped__(*args, **kwargs)

        inputs = clone_tensors((args, kwargs))
        output, failure = None, None
        try:
            output = self.__wrapped__(*args, **kwargs)  # its inner modules are tested, and cut, in here
        except Exception as error:
            failure = error
        finder.is_testing = True
        try:
            mended = self._test(inputs, output, failure, row)
        finally:
            finder.is_testing = False
        if mended is None and failure:
            raise failure
        return output if mended is None else mended

    def _test(self, inputs: Any, output: Any, failure: Exception | None, row: PackedRow) -> Any:
        """Cut the module if it needs it and can be cut. Returns its corrected output, or None if it was not cut."""
        try:
            with preserved(self.module):
                args, kwargs = clone_tensors(inputs)
                cut, expected = learn_axes(self.__wrapped__, args, kwargs, row)
        except Exception:  # its inputs or outputs do not divide by token
            return None
        if not tensors(expected):
            return None  # if something is wrong here, the module around it will fail in turn

        watch = RowWatch(self.finder.segments)
        if isinstance(failure, UnsupportedOnPackedRow):
            reason = str(failure)
        elif failure:
            reason = "it cannot take a packed row"
        elif self._spreads_nan(inputs, cut, watch):
            reason = "it mixes tokens"
            if self._neighbours_matter(inputs, cut):
                self.finder.mixes_visibly.add(self.module)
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
        self.finder.cuts[self.module] = replace(cut, can_stack=self._agrees(stacked, expected, cut, inputs, row))
        return expected

    def _by_segment(self, cut: Cut, inputs: Any, row: PackedRow) -> Any:
        try:
            with preserved(self.module):
                args, kwargs = clone_tensors(inputs)
                return run_per_segment(cut, self.__wrapped__, args, kwargs, row)
        except Exception:  # None agrees with nothing
            return None

    def _agrees(self, output: Any, expected: Any, cut: Cut, inputs: Any, row: PackedRow) -> bool:
        def by_token(tree: Any) -> dict[Any, Tensor]:
            axes = {path: max(cut.output_axes.get(path) or 0, 0) for path in tensors(expected)}
            return {path: tensor.movedim(axes[path], 0) for path, tensor in tensors(tree).items() if path in axes}

        def rerun() -> dict[Any, Tensor]:
            return by_token(self._by_segment(cut, inputs, row))

        comparisons = compare_outputs(by_token(output), by_token(expected), rerun, self.finder.most_reruns)
        return all(comparison.answer is not Answer.DIFFERENT for comparison in comparisons.values())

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
        poisoned = self.finder.poisoned
        args, kwargs = inputs = clone_tensors(inputs)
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


class _BoundaryTest(_ModuleTest):
    """Tests whether a cut module is also exact without the cut, when it is given the boundaries."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        row, cut = current_row(), self.finder.cuts[self.module]
        if row is None:
            return self.__wrapped__(*args, **kwargs)
        inputs = clone_tensors((args, kwargs))
        expected = run_per_segment(cut, self.__wrapped__, clone_tensors(args), clone_tensors(kwargs), row)
        try:
            output = self.__wrapped__(*args, **kwargs)
        except Exception:  # the kernel is missing
            return expected
        watch = RowWatch(self.finder.segments)
        isolates = not self._spreads_nan(inputs, cut, watch)
        # A GPU kernel may load a whole tile and multiply the part past a boundary by 0, which lets NaN through.
        if not isolates and self.module in self.finder.mixes_visibly:
            isolates = not self._neighbours_matter(inputs, cut)
        is_exact = isolates and not watch.reason and self._agrees(output, expected, cut, inputs, row)
        self.finder.cuts[self.module] = replace(cut, takes_boundaries=is_exact)
        return expected


# Which axis of a module's inputs and outputs counts the tokens. No other axis has the length of the probe row.


def learn_axes(forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], row: PackedRow) -> tuple[Cut, Any]:
    """Run the module once per segment. Returns the cut that does so, and the module's output for the row."""
    inputs = tensors(without_boundaries(args, kwargs))
    counters = frozenset(path for path, tensor in inputs.items() if _is_counter(tensor, row.tokens))
    axes = {path: None if path in counters else _input_axis(tensor, row.tokens) for path, tensor in inputs.items()}
    cut = Cut(input_axes=axes, counters=counters)

    pieces = Pieces(cut, args, kwargs, row)
    outputs = pieces.run(forward)
    by_path = [tensors(output) for output in outputs]
    in_all = [path for path in by_path[0] if all(path in output for output in by_path)]
    axes = {path: _output_axis([each[path] for each in by_path], pieces.groups) for path in in_all}
    cut = replace(cut, output_axes=axes)
    return cut, join(cut, outputs, row, stack=False)


def _is_counter(tensor: Tensor, tokens: int) -> bool:
    return tensor.shape[-1:] == (tensor.numel(),) and is_row_index(tensor, tokens)


def _input_axis(tensor: Tensor, tokens: int) -> int | None:
    axes = [axis for axis, size in enumerate(tensor.shape) if size == tokens]
    if len(axes) > 1:
        raise UnsupportedOnPackedRow("it takes a tensor for every pair of tokens")
    return axes[0] if axes else None


def _output_axis(parts: list[Tensor], groups: Groups) -> int | None:
    axis = token_axis(parts, groups)
    is_pooled = parts[0].ndim == 2 and {part.shape for part in parts} == {(1, parts[0].shape[1])}
    return EACH_EXAMPLE if axis is None and is_pooled else axis
