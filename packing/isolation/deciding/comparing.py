"""Comparing the whole model, under the policy on trial, with its examples alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...batch import collate, to_device
from ...devices import asks_for_another_device, raise_if_out_of_memory
from ...errors import PackingError, brief
from ...models import internals
from ...models.properties import context_length, has_experts, input_device, ordinary_tokens
from ...models.state import preserved, set_training, without_dropout
from ...models.trees import tensors
from ...reference import Answer, Reference, judge_lazily, token_errors
from ...segments import Segments
from ..running.call import UnsupportedOnPackedRow
from .watch import RowWatch

_POISONED = (0, 1, 4)  # segments that carry NaN; the clean ones have such neighbours on both sides
_LONG = 70  # tokens: some models run other code on an example that is longer than a few dozen
_CROWD = 128  # copies of one example, whose tokens all want the same experts


class CannotRun(PackingError):
    """The model does not work even unpacked."""


class WrongDevice(CannotRun):
    """The model does not work on this device, but may on another."""


class OneOutputPerRow(PackingError):
    """The model has no output for each token to compare."""


class Verifier:
    """Runs trial rows through `forward`, which is the model or a part of it. Each `find_` gives a problem, or None."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self.model = model
        self.experts = has_experts(model)
        self.too_noisy = False
        self.uses_longest = False

        # A prime length that is no dimension of any weight tells the token axis from all the others.
        taken = {size for parameter in model.parameters() for size in internals.full_shape(parameter)}
        total = next(n for n in count(23) if n not in taken and all(n % divisor for divisor in range(2, n)))
        self.segments = Segments([2, 1, total - 8, 2, 1, 2])
        self.poisoned = torch.from_numpy(np.isin(self.segments.segment_ids, _POISONED))
        pool = np.random.default_rng(0).permutation(ordinary_tokens(model))
        self._poison_ids, self._clean_ids = np.array_split(pool, 2)
        ids = np.where(self.poisoned, np.resize(self._poison_ids, total), np.resize(self._clean_ids, total))
        self.examples = [ids[place] for place in self.segments.slices]

        # The reference must not refer to `self`: a cycle would keep its logits in memory during training.
        self._scores = scores = partial(_scores, forward, total)
        self._reference = Reference(model, lambda input_ids: scores(input_ids=input_ids, use_cache=False))
        try:
            for example in self.examples:
                self._reference.alone(example)
        except OneOutputPerRow:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            problem = f"The model fails on a plain batch of token ids on {input_device(model)} ({brief(error)})."
            if asks_for_another_device(error):
                raise WrongDevice(f"{problem} Move it to where it can run.") from error
            raise CannotRun(f"{problem} Only models that can read text alone can be packed.") from error

    def run_row(self, examples: Sequence[np.ndarray] | None = None, rows: int = 1) -> Tensor:
        batch = to_device(collate({"input_ids": ids} for ids in examples or self.examples), input_device(self.model))
        with preserved(self.model):
            return self._scores(**{name: batch[name].view(rows, -1) for name in ("input_ids", "position_ids")})

    def counts_from_zero(self) -> bool:
        """Whether positions 0, 1, 2, ... are what the model gives an example by itself. RoBERTa's start at 2.

        The runs have the same shapes, so they must agree to the last bit, however coarse the precision.
        """
        input_ids = torch.from_numpy(self.examples[2])[None].to(input_device(self.model))
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        own_scores, own_lookups = self._run_recording_lookups(input_ids=input_ids)
        try:
            scores, lookups = self._run_recording_lookups(input_ids=input_ids, position_ids=positions)
        except (TypeError, ValueError):  # it takes none, and will be given none
            return True
        repeatable = torch.equal(own_scores, self._reference.alone(self.examples[2]))
        return lookups == own_lookups and (torch.equal(scores, own_scores) or not repeatable)

    def _run_recording_lookups(self, **inputs: Any) -> tuple[Tensor, list[list[int]]]:
        """The scores, and the indices given to each embedding table. A table of tiny weights hardly moves scores."""
        lookups: list[list[int]] = []

        def record(_: nn.Module, args: tuple) -> None:
            lookups.extend(indices.flatten().tolist() for indices in args[:1] if torch.is_tensor(indices))

        with ExitStack() as stack:
            stack.enter_context(preserved(self.model))
            for module in self.model.modules():
                if type(module) is nn.Embedding:
                    stack.enter_context(module.register_forward_pre_hook(record))
            return self._scores(**inputs, use_cache=False), lookups

    def find_any_problem(self) -> str | None:
        return self.find_problem_in_rows() or self._find_path_between_examples()

    def find_problem_in_rows(self) -> str | None:
        short = [self.examples[index] for index in (0, 1, 4, 3)]
        long = np.resize(self._clean_ids, min(_LONG, (context_length(self.model.config) or _LONG + 4) - 4))
        problem = (
            self.find_problem_in_row()
            or self.find_problem_in_row(short, rows=2)
            or self.find_problem_in_row([self.examples[0], long])
        )
        if problem is None and self.experts and self.find_problem_in_row([self.examples[0]] * _CROWD):
            problem = "its experts have a capacity, for which the examples of a row compete"
        return problem

    def find_problem_in_sharing(self) -> str | None:
        """On examples that part early and late, one that is a prefix, one that repeats, and one that shares nothing."""
        long, other = self.examples[2], self._poison_ids
        late = np.append(long[:11], other[:5])
        return self.find_problem_in_row([long, late, long[:5], np.append(late[:13], other[5]), self.examples[3], long])

    def find_problem_in_row(self, examples: Sequence[np.ndarray] | None = None, rows: int = 1) -> str | None:
        try:
            found = self.run_row(examples, rows)
        except Exception as error:  # the model's own code, on inputs that it was not written for
            raise_if_out_of_memory(error)
            return _failure(error)
        examples = examples or self.examples
        errors = token_errors(found, torch.cat([self._reference.alone(example) for example in examples]))
        # Judge the examples together, because one of a token or two is too short to measure the noise on.
        verdict = judge_lazily(errors, lambda: self._reference.compare(found, examples).noise)
        self.too_noisy |= verdict.answer is Answer.CANNOT_TELL
        return "its outputs differ from those of the examples alone" if verdict.answer is Answer.DIFFERENT else None

    def _find_path_between_examples(self) -> str | None:
        watch = RowWatch(self.segments)
        try:
            with self._poisoned_embeddings(), watch:
                outputs = [self.run_row()]
        except Exception as error:
            raise_if_out_of_memory(error)
            return _failure(error)
        with preserved(self.model), without_dropout(self.model), self._poisoned_embeddings():
            set_training(self.model, True)
            try:
                outputs.append(self.run_row())
            except Exception:  # in training it needs inputs that we cannot make up, such as token types
                outputs.append(outputs[0])
        self.uses_longest |= watch.uses_longest
        in_evaluation, in_training = (bool(output[~self.poisoned].isnan().any()) for output in outputs)
        if in_evaluation or in_training:
            when = "" if in_evaluation else ", in training"
            return f"it carries information between tokens outside its layers{when}"
        return watch.reason

    @contextmanager
    def _poisoned_embeddings(self) -> Iterator[None]:
        def poison(_: nn.Module, args: tuple, output: Tensor) -> Tensor:
            hit = torch.isin(args[0], torch.from_numpy(self._poison_ids).to(args[0].device))
            return output.masked_fill(hit.to(output.device)[..., None], torch.nan)

        with self.model.get_input_embeddings().register_forward_hook(poison):
            yield


def _scores(forward: Callable[..., Any], trial_tokens: int, **inputs: Any) -> Tensor:
    """Logits, or the last hidden states of a model without a head, with one row for each token."""
    output = forward(**inputs)
    if isinstance(output, Mapping) and "logits" in output:
        scores = output["logits"]
    else:
        scores = next(tensor for tensor in tensors(output).values() if tensor.ndim > 0)  # an aux_loss may lead
    is_trial_row = inputs["input_ids"].shape == (1, trial_tokens)
    if scores.ndim < 3 or (is_trial_row and _pools_the_row(output, trial_tokens)):
        raise OneOutputPerRow("it gives one output for each row, as a classifier or a reward model does")
    return scores.flatten(0, 1)


def _pools_the_row(output: Any, tokens: int) -> bool:
    """Whether some output, other than a loss, has a single entry for a row of several examples."""
    return any(
        tensor.ndim in (1, 2) and len(tensor) == 1 and tokens not in tensor.shape and "loss" not in str(path)
        for path, tensor in tensors(output).items()
    )


def _failure(error: Exception) -> str:
    is_ours = isinstance(error, UnsupportedOnPackedRow | OneOutputPerRow)
    return str(error) if is_ours else f"it fails on a packed row ({brief(error)})"
