"""Finding, by experiment, the fastest policy under which a model is exact. Nothing goes by the model's name.

Short made-up rows run under each candidate policy, and are compared with their examples alone. From the fastest down:

1. One pass, in which modules that mix tokens are given the boundaries, and keep examples apart by themselves.
2. One pass, in which those modules are cut: they run once for each segment. `cuts` finds them.
3. One pass through the whole body for each example.

If none is exact, the model is refused.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.batch import HostCopies, read_contents, to_device
from ..core.collate import collate
from ..core.errors import PackingError, brief
from ..core.segments import Segments
from ..models import internals, sharding
from ..models.anatomy import bodies, context_length, has_experts, ordinary_tokens
from ..models.devices import asks_for_another_device, input_device, raise_if_out_of_memory
from ..models.experiments import experiment, hooks_muted, preserved, set_training
from ..models.tensors import tensors
from ..reference import Answer, Reference, most_reruns
from .call import Call, PackingMode, Request, UnsupportedOnPackedRow, entered
from .cuts import CutFinder
from .forward import POOLED, run_packed, run_unpacked
from .per_segment import set_cuts
from .refusals import ADAPTER_BY_ROW
from .state import EACH_EXAMPLE, Candidate, Cut, Isolation, Options, Patch, Policy, Scan, cut_of, slow_but_exact
from .verify import compare_outputs
from .watch import RowWatch


def probe_model(isolation: Isolation, start: Any, forward: Any) -> Policy:
    """Probe the model, and give it the resulting policy. `forward` calls `start`, which is the model or its body."""
    with isolation.lock:  # no other thread may find the model without a policy in between
        return adopt(isolation, _find_policy(isolation, start, forward))


def adopt(isolation: Isolation, policy: Policy) -> Policy:
    isolation.policy, isolation.histories = policy, {}
    set_cuts(isolation.model, policy.cuts)
    if policy.why_per_example:
        isolation.warn_once(slow_but_exact(isolation.model, policy.why_per_example))
    return policy


def agree_on_policy(isolation: Isolation, entry: Patch) -> None:
    """Give every rank the policy of the first rank that has one. Often only rank 0 had weights before sharding.

    If none has one, all ranks probe together, because the experiments call the sharded layers.
    """
    model, own = isolation.model, isolation.policy
    if own is not None:  # wrappers may have renamed the modules since
        own = replace(own, cuts={name: cut for name, module in model.named_modules() if (cut := cut_of(module))})
    agreed = sharding.first_offer(own, model)
    if agreed is None:
        agreed = sharding.first_offer(_find_policy(isolation, entry.module, entry), model)
    adopt(isolation, agreed)
    isolation.ranks_agree = True


_ON_SDPA = Options("sdpa")  # the tests use NaN, which a fused kernel may let across a boundary


class _NotExact(Exception):
    """No policy gave the examples what they get alone."""


def _find_policy(isolation: Isolation, start: nn.Module, forward: Callable[..., Any]) -> Policy:
    """Raises if no policy is exact."""
    model = isolation.model
    if _has_activated_lora(model) and not isolation.options.remove_padding:
        raise PackingError(ADAPTER_BY_ROW)
    try:
        with _probing(isolation, model):
            # The user's hooks come and go, so they are left to the self-check, unless the model needs them to run.
            with suppress(CannotRun), hooks_muted(Scan(model).hooks):
                return _search(isolation, start, forward)
            return _search(isolation, start, forward)
    except _NotExact as problem:
        raise PackingError(
            f"{type(model).__name__} cannot be packed exactly, even with its layers run once per example: "
            f"{problem}. Train it on padded batches."
        ) from None


def _search(isolation: Isolation, start: nn.Module, forward: Callable[..., Any]) -> Policy:
    model = isolation.model
    body = bodies(model)[0]
    try:
        return _in_finest_precision(model, lambda: _Search(isolation, forward).best_policy())
    except (OneOutputPerRow, CannotRun, _NotExact) as problem:
        if start is body or isinstance(problem, WrongDevice):
            raise
        why = "its head does not take a plain batch of ids" if isinstance(problem, CannotRun) else str(problem)
    # The body may still be exact. That is enough for `autopack`, which gives the head a padded batch.
    policy = _in_finest_precision(model, lambda: _Search(isolation, body).best_policy())
    return replace(policy, why_needs_padded_batch=why)


def wrapper_problem(isolation: Isolation, policy: Policy, wrapper: nn.Module) -> str | None:
    """Why the wrapper cannot take a packed row. Its own layers are never cut, so they must keep examples apart."""
    try:
        with _probing(isolation, wrapper), hooks_muted(Scan(wrapper).hooks):
            isolation.candidate = Candidate(policy, _ON_SDPA, {})
            return _in_finest_precision(isolation.model, ProbeRows(isolation.model, wrapper).find_any_problem)
    except OneOutputPerRow as error:
        return str(error)
    except CannotRun as error:
        if not isolation.options.remove_padding:  # under autopack its layers see the padded batch
            isolation.warn_once(
                f"{type(wrapper).__name__} could not be called with input_ids alone "
                f"({brief(error.__cause__ or error)}), so only the model inside it was checked. Make sure that its "
                "own layers do not mix tokens."
            )
        return None


def _has_activated_lora(model: nn.Module) -> bool:
    variants = (variant for module in model.modules() for variant in vars(module).get("lora_variant", {}).values())
    return any("ALora" in type(variant).__name__ for variant in variants)


@contextmanager
def _probing(isolation: Isolation, model: nn.Module) -> Iterator[None]:
    """An experiment on the isolated model or its wrapper, in eval mode and without gradients."""
    with isolation.lock, experiment(model), torch.no_grad(), entered(None):
        set_training(model, False)
        try:
            yield
        finally:
            isolation.candidate = None


def run_candidate(isolation: Isolation, candidate: Candidate, request: Request) -> Any:
    """The model's `Entry` sends its calls here while it is being probed. There is no self-check and no fallback."""
    host = HostCopies(request.inputs.get("input_ids"))
    contents = read_contents(request.inputs, host)
    if contents is None or not contents.packed:  # an example alone
        return run_unpacked(isolation, request)
    policy, scan = candidate.policy, Scan(isolation.model)
    mode = PackingMode.PER_EXAMPLE if policy.why_per_example else PackingMode.SHARED
    call = Call(isolation, candidate.options, policy, scan, request.inputs, host, contents, True, scan.is_sharded)
    return run_packed(replace(call, mode=mode), request)


def _in_finest_precision(model: Any, run: Callable[[], Any]) -> Any:
    device = input_device(model).type
    try:
        with torch.autocast(device, enabled=False):
            return run()
    except CannotRun:  # flash attention over fp32 weights works only under autocast
        with torch.autocast(device):
            return run()


class _Search:
    """Tries policies on the probe rows, from the fastest down."""

    def __init__(self, isolation: Isolation, forward: Callable[..., Any]) -> None:
        self.isolation, self.model = isolation, isolation.model
        self.patterns: dict[Any, Any] = {}
        self.plain = Policy(
            device=next(self.model.parameters()).device.type,
            body_cut=Cut(output_axes={(POOLED,): EACH_EXAMPLE}),
            gives_token_types=any(name.endswith("token_type_ids") for name, _ in self.model.named_buffers()),
        )
        self._try(self.plain)
        self.rows = ProbeRows(self.model, forward)

    def best_policy(self) -> Policy:
        return replace(self._exact_policy(), patterns=self.patterns, too_noisy=self.rows.too_noisy)

    def _try(self, policy: Policy, options: Options = _ON_SDPA) -> Policy:
        """Have the model's calls run under this policy from now on."""
        self.isolation.candidate = Candidate(policy, options, self.patterns)
        set_cuts(self.model, policy.cuts)
        return policy

    def _exact_policy(self) -> Policy:
        rows = self.rows
        plain = self._try(replace(self.plain, gives_positions=rows.counts_from_zero()))

        finder = CutFinder(rows.segments, rows.poisoned, most_reruns(self.model, rows.segments.total))
        finder.find_cuts(bodies(self.model)[0], rows.run_row)
        if finder.cuts:
            self._try(replace(plain, gives_boundaries=True))
            finder.find_boundary_kernels(rows.run_row)
        cuts = {name: finder.cuts[module] for name, module in self.model.named_modules() if module in finder.cuts}
        remembers_length = any(cut.remembers_length for cut in cuts.values())

        body_cut = replace(plain.body_cut, remembers_length=remembers_length)
        one_pass = self._try(replace(plain, cuts=cuts, body_cut=body_cut))
        problem = rows.find_any_problem()
        if problem is None:
            return self._with_sharing(self._with_boundaries(one_pass))

        remembers_length |= rows.uses_longest
        for can_stack in (True, False):
            body_cut = replace(body_cut, can_stack=can_stack, remembers_length=remembers_length)
            per_example = self._try(replace(plain, body_cut=body_cut, why_per_example=problem, why_no_sharing=problem))
            remaining = rows.find_any_problem()
            if remaining is None:
                return per_example
        raise _NotExact(remaining)

    # Each of these takes a policy that is exact in one pass, and finds out whether the model can do one thing more.

    def _with_boundaries(self, policy: Policy) -> Policy:
        if not any(cut.takes_boundaries for cut in policy.cuts.values()):
            return policy
        with_boundaries = self._try(replace(policy, gives_boundaries=True))
        return policy if self.rows.find_problem_in_rows() else with_boundaries

    def _with_sharing(self, policy: Policy) -> Policy:
        if policy.body_cut.remembers_length:
            return replace(policy, why_no_sharing="its outputs depend on an example's whole length")
        if not self.isolation.options.share_prefixes:
            return policy
        self._try(policy, replace(_ON_SDPA, share_prefixes=True))
        problem = self.rows.find_problem_in_sharing()
        # Attention is known to be causal from its mask. Only the comparison shows that a cut module is.
        if problem is None and policy.cuts and self.rows.too_noisy:
            problem = "its outputs are too noisy to show that sharing is exact"
        return replace(policy, why_no_sharing=problem)


# The probe rows.


_POISONED = (0, 1, 4)  # segments that carry NaN; the clean ones have such neighbours on both sides
_LONG = 70  # tokens: some models run other code on an example that is longer than a few dozen
_CROWD = 128  # copies of one example, whose tokens all want the same experts


class CannotRun(PackingError):
    """The model does not work even unpacked."""


class WrongDevice(CannotRun):
    """The model does not work on this device, but may on another."""


class OneOutputPerRow(PackingError):
    """The model has no output for each token to compare."""


class ProbeRows:
    """Runs made-up rows through `forward`. Each `find_` method returns a problem in words, or None."""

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
        self.examples = [ids[span] for span in self.segments.slices]
        self._long = np.resize(self._clean_ids, min(_LONG, (context_length(model.config) or _LONG + 4) - 4))

        # The reference must not refer to `self`: a cycle would keep its logits in memory during training.
        self._scores = scores = partial(_scores, forward, total)
        self._run_alone = lambda input_ids: scores(input_ids=input_ids, use_cache=False)
        self._reference = Reference(model, self._run_alone)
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
        problem = (
            self.find_problem_in_row()
            or self.find_problem_in_row(short, rows=2)
            or self.find_problem_in_row([self.examples[0], self._long])
        )
        if problem is None and self.experts and self.find_problem_in_row([self.examples[0]] * _CROWD):
            problem = "its experts have a capacity, for which the examples of a row compete"
        return problem

    def find_problem_in_sharing(self) -> str | None:
        """On examples that part early and late, one that is a prefix, one that repeats, and one that shares nothing."""
        long, other = self.examples[2], self._poison_ids
        late = np.append(long[:11], other[:5])
        short = [long, late, long[:5], np.append(late[:13], other[5]), self.examples[3], long]
        # Repeated tokens tie in a top-k, as Doge's attention takes, and ties break differently at another length.
        repetitive = np.resize(long[:5], len(self._long))
        return self.find_problem_in_row(short) or self.find_problem_in_row([repetitive, repetitive[: _LONG // 3]])

    def find_problem_in_row(self, examples: Sequence[np.ndarray] | None = None, rows: int = 1) -> str | None:
        try:
            found = self.run_row(examples, rows)
        except Exception as error:  # the model's own code, on inputs that it was not written for
            raise_if_out_of_memory(error)
            return _failure(error)
        examples = examples or self.examples

        # The examples are judged together, because one of a token or two is too short to measure the noise on.
        def rerun() -> dict[str, Tensor]:
            return {"scores": self._alone(Reference(self.model, self._run_alone), examples)}

        wanted = {"scores": self._alone(self._reference, examples)}
        comparisons = compare_outputs({"scores": found}, wanted, rerun, most_reruns(self.model, tokens=1))
        answers = {comparison.answer for comparison in comparisons.values()}
        self.too_noisy |= Answer.CANNOT_TELL in answers
        return "its outputs differ from those of the examples alone" if Answer.DIFFERENT in answers else None

    @staticmethod
    def _alone(reference: Reference, examples: Sequence[np.ndarray]) -> Tensor:
        return torch.cat([reference.alone(example) for example in examples])

    def _find_path_between_examples(self) -> str | None:
        """Put NaN into some examples. It spreads along any path between tokens, even one whose weight is 0 today."""
        watch = RowWatch(self.segments)
        try:
            with self._poisoned_embeddings(), watch:
                outputs = [self.run_row()]
        except Exception as error:
            raise_if_out_of_memory(error)
            return _failure(error)
        with preserved(self.model), self._poisoned_embeddings():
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


def _scores(forward: Callable[..., Any], probe_tokens: int, **inputs: Any) -> Tensor:
    """Logits, or the last hidden states of a model without a head, with one row for each token."""
    output = forward(**inputs)
    if isinstance(output, Mapping) and "logits" in output:
        scores = output["logits"]
    else:
        scores = next(tensor for tensor in tensors(output).values() if tensor.ndim > 0)  # an aux_loss may lead
    is_probe_row = inputs["input_ids"].shape == (1, probe_tokens)
    if scores.ndim < 3 or (is_probe_row and _pools_the_row(output, probe_tokens)):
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
