"""The checks. Each takes a trial and returns a `Result`. That of the loss has a file of its own."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import count
from ..core.segments import IGNORE
from ..models.anatomy import embeddings_of, has_experts, layers_of
from ..models.devices import is_out_of_memory
from ..models.experiments import overridden
from ..models.gradients import GradientSketches
from ..reference import Answer, Comparison, Noise, compare, is_same_number, most_reruns, token_errors
from .causes import explain_difference, explain_leak
from .findings import Finding, Result, finding, noted
from .locate import BatchTargets, Located, locate
from .loss import Sketches, cross_entropy_scale
from .observe import Graph
from .report import MeasuredMask, runs_of
from .rows import TokenisedExample
from .trial import Effect, Trial, cross_entropy

# Layout: is every token in the batch, is each example in one piece, and do the offsets say so?


def check_layout(batch: Mapping[str, Any], examples: list[TokenisedExample]) -> Result:
    found = locate(batch, examples)
    targets = BatchTargets(batch, found, examples)
    needs_last_token = targets.given is not None and not targets.come_shifted  # as an input, it predicts nothing
    findings, lost, split = [], [], []
    for example, slots in enumerate(found.slots):
        needed = slots if needs_last_token else slots[:-1]
        lost += [(example, position) for position in np.flatnonzero(needed < 0).tolist()]
        if len(set((slots[slots >= 0] // found.width).tolist())) > 1:
            split.append((example, len(found.intact(example))))
    if lost:
        total = sum(map(len, found.slots))
        findings.append(finding("tokens_lost", f"{len(lost):,} of {total:,} tokens are missing.", tokens=lost))
    if split:
        findings.append(finding("example_split", f"This happened to {count(len(split), 'example')}.", tokens=split))
    return Result("layout", findings or _offset_faults(batch, found))


def _offset_faults(batch: Mapping[str, Any], found: Located) -> list[Finding]:
    starts = sorted(int(slots[0]) for slots in found.slots if slots[0] >= 0)
    inside = set(np.flatnonzero(found.positions > 0).tolist())
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"):
        if batch.get(name) is not None:
            offsets = torch.as_tensor(batch[name]).flatten().tolist()
            if offsets[-1] != found.ids.size or set(starts) - set(offsets) or inside & set(offsets):
                evidence = f"{name} is {_as_text(offsets)}; the examples start at {_as_text(starts)}"
                return [finding("offsets", f"{evidence} in {found.ids.size:,} tokens.")]
    longest = int(found.positions.max()) + 1
    for name in ("max_length_q", "max_length_k"):
        if batch.get(name) is not None and int(batch[name]) < longest:
            return [finding("offsets", f"{name} is {int(batch[name]):,}, and an example has {longest:,} tokens.")]
    return []


def _as_text(numbers: list[int]) -> str:
    return np.array2string(np.array(numbers), separator=", ", threshold=12, formatter={"int": str})


# Labels: does the batch ask each token to predict what its example does?


def check_labels(trial: Trial) -> Result:
    if trial.targets.given is None:
        return noted("The batch has no labels, so what it trains on was read from its loss, if any.")
    loss_corrects_them = cross_entropy_scale(trial, "wanted") and not cross_entropy_scale(trial, "given")
    # A shared token has several targets and only one label, so there the loss decides.
    faults = [] if loss_corrects_them or trial.located.shares_tokens else _label_faults(trial, trial.targets.given)
    is_causal = trial.alone.controls.is_causal
    return Result("labels", [fault for fault in faults if is_causal or fault.code != "boundary_target"])


def _label_faults(trial: Trial, given: np.ndarray) -> list[Finding]:
    slots, targets = trial.targets.wanted
    wanted = np.full_like(given, IGNORE)
    wanted[slots] = targets
    tokens: dict[str, list[tuple[int, int]]] = {}
    for slot in np.flatnonzero(given != wanted).tolist():
        if fault := _label_fault(trial, slot, given[slot], wanted[slot]):
            code, example, position = fault
            tokens.setdefault(code, []).append((example, position))
    findings = [
        finding(code, f"This holds for {count(len(where), 'label')}.", tokens=[t for t in where if t[0] >= 0])
        for code, where in tokens.items()
    ]
    has, should_have = ((each.reshape(trial.located.ids.shape) != IGNORE).any(1) for each in (given, wanted))
    if empty := int((should_have & ~has).sum()):
        findings.append(finding("no_targets", f"This holds for {empty} of {count(len(has), 'row')}."))
    return findings


def _label_fault(trial: Trial, slot: int, given: int, wanted: int) -> tuple[str, int, int] | None:
    """The code for a slot with a wrong target, and the example and position of the token that it is about."""
    found, come_shifted = trial.located, trial.targets.come_shifted
    example, position = int(found.owners[slot]), int(found.positions[slot]) + 1
    if example < 0 or position == len(trial.examples[example]):
        following = int(found.owners[slot + 1]) if (slot + 1) % found.width else -1
        return ("boundary_target", following, 0) if following >= 0 else ("extra_targets", example, position)
    if found.slots[example][position] != slot + 1 and not come_shifted:
        return None  # the example is cut here, which the check of the layout reports
    if wanted == IGNORE:
        return "prompt_mask_lost", example, position
    if given == IGNORE and wanted == trial.job.vocabulary.eos:
        return "eos_masked", example, position
    return "targets_lost", example, position


# Leaks: does any output depend on another example's tokens, or on later ones?


_SHOWN = 6  # examples in the measured mask; each costs a call


def check_isolation(
    trial: Trial, difference: Effect, explains: bool, measures_mask: bool, once: bool = False
) -> Result:
    """Swap some examples' tokens, and see whether the others move.

    `explains` asks for the cause and the measured mask of a leak, and `measures_mask` for that mask in any case.
    """
    everyone = trial.in_batch_order
    shown = _examples_to_show(trial, difference)
    groups: list[Collection[int]] = [[index] for index in shown] if measures_mask else []
    if len(groups) < len(everyone):
        # So that neighbours, the batch's two ends and an example that differs are each watched.
        groups += [[index for index in everyone if index != example] for example, _ in difference.tokens[:1]]
        groups += [everyone[::2], everyone[1::2], everyone[:-1]][: 1 if once else 3]
    leaking = (group for group in groups if 0 < len(group) < len(everyone) and trial.swap(group))
    if (sources := next(leaking, None)) is None:
        no_influence = {"influence": [[0.0] * len(shown) for _ in shown]}
        return Result("isolation", measured=_measure_mask(trial, shown) if measures_mask else no_influence)
    if not explains:
        return Result("isolation", [finding("leak", "")])
    shown = _examples_to_show(trial, trial.swap(sources))
    measured = _measure_mask(trial, shown)
    sources = next(([index] for index in shown if trial.swap([index])), sources)
    return Result("isolation", explain_leak(trial, sources, trial.swap(sources)), measured=measured)


def check_causality(trial: Trial, difference: Effect) -> Result:
    """Swap the second half of the longest example, and what follows the first token that differs."""
    longest = max(range(len(trial.examples)), key=lambda index: len(trial.located.intact(index)))
    splits = [(longest, len(trial.located.intact(longest)) // 2)]
    splits += [(example, position + 1) for example, position in difference.tokens[:1]]
    for example, start in splits:
        if effect := trial.swap_ending(example, start):
            evidence = f"Replacing the end of example {example + 1} moved its earlier logits by {effect.gap:.3g}."
            return Result("causality", [finding("future_tokens", evidence, effect.first_layer(), effect.tokens)])
    return Result("causality")


def _examples_to_show(trial: Trial, effect: Effect) -> list[int]:
    """The first examples of the batch. If an affected one is further on, its neighbours and its row's first."""
    order = [index for index in trial.in_batch_order if len(trial.located.intact(index))]
    at = order.index(effect.tokens[0][0]) if effect else 0
    if at < _SHOWN:
        return order[:_SHOWN]
    rows = [trial.located.slots[index][0] // trial.located.width for index in order]
    first = min(rows.index(rows[at]), at - _SHOWN + 2)
    return [order[first], *order[at - _SHOWN + 3 : at + 2]]


def _measure_mask(trial: Trial, shown: list[int]) -> dict[str, Any]:
    lengths = [len(trial.located.intact(index)) for index in shown]
    effects = [trial.swap([index]) if len(trial.examples) > 1 else Effect() for index in shown]
    reads, influence = [], []
    for effect in effects:
        moved = [np.array([position for owner, position in effect.tokens if owner == index]) for index in shown]
        reads.append([runs_of(positions) for positions in moved])
        influence.append([effect.by_example[i] if len(own) else 0.0 for i, own in zip(shown, moved, strict=True)])
    ids = [list(trial.examples[index].ids[:length]) for index, length in zip(shown, lengths, strict=True)]
    words = {token: trial.job.vocabulary.text_of(token) for token in {token for own in ids for token in own}}
    tokens = [[words[token] or str(token) for token in own] for own in ids]
    mask = MeasuredMask(trial.case.name, shown, len(trial.examples), tokens, reads, trial.alone.controls.is_causal)
    return {"mask": vars(mask), "influence": influence}


# Logits: are each example's those that it gets alone?


def check_logits(trial: Trial, difference: Effect, explains: bool) -> Result:
    if difference:
        return Result("logits", [explain_difference(trial, difference) if explains else finding("logits_differ", "")])
    if difference.cannot_tell:
        noise = np.quantile(difference.comparison.noise, 0.9)
        return Result("logits", [finding("blind", f"Correct runs differ by as much as {noise:.0%} in their logits.")])
    return Result("logits", [] if trial.base.scores is None else _score_faults(trial, trial.base.scores))


def _score_faults(trial: Trial, scores: torch.Tensor) -> list[Finding]:
    """A classifier gives one result for each example."""
    examples = [trial.examples[index] for index in trial.in_batch_order]
    if len(scores) != len(examples):
        evidence = f"The model gives {count(len(scores), 'score')} for {count(len(examples), 'example')}."
        return [finding("scores_differ", evidence)]
    wanted = torch.cat([trial.alone.run(example).scores for example in examples])  # type: ignore[misc]

    def rerun() -> Tensor:
        return torch.cat([trial.alone.call(example.as_inputs()).scores for example in examples])  # type: ignore[misc]

    differs = compare(scores, wanted, Noise(wanted, rerun, most_reruns(trial.job.model, len(wanted)))).differs
    evidence = f"Those of {count(int(differs.sum()), 'example')} are off by up to {(scores - wanted).abs().max():.3g}."
    return [finding("scores_differ", evidence)] if differs.any() else []


def measure_impact(trial: Trial) -> dict[str, float]:
    """How far the job moves the predictions on real examples."""
    owners, positions = trial.located.owners[trial.sampled], trial.located.positions[trial.sampled]
    divergences, changes = [], []
    for index in np.unique(owners).tolist():
        alone = trial.alone.whole_logits(trial.examples[index], np.sort(positions[owners == index]))
        packed = trial.base.whole_logits[torch.from_numpy(owners == index)]
        log_p, log_q = alone.log_softmax(-1), packed.log_softmax(-1)
        divergences.append((log_p.exp() * (log_p - log_q)).nansum(-1).clamp(min=0))
        changes.append(alone.argmax(-1) != packed.argmax(-1))
    kl = torch.cat(divergences)
    return {
        "examples": len(divergences),
        "tokens": len(kl),
        "mean_kl": float(kl.mean()),
        "max_kl": float(kl.max()),
        "top_prediction_changed": float(torch.cat(changes).float().mean()),
    }


# Gradients: are those of every trained weight those of the examples alone?


@dataclass(frozen=True)
class _Compared:
    found: Tensor
    wanted: Tensor
    comparison: Comparison

    def __str__(self) -> str:
        size = float(self.found.norm() / self.wanted.norm().clamp(min=1e-30))
        cosine = float(torch.cosine_similarity(self.found.flatten(), self.wanted.flatten(), 0))
        return (
            f"The gradients of {int(self.comparison.differs.sum()):,} of {len(self.found):,} parameters differ. "
            f"Together they are {size:.3g} times as large as alone, at a cosine of {cosine:.3f}."
        )


def surrogate_loss(trial: Trial) -> tuple[Callable[[Graph], Tensor], Sketches]:
    """A plain cross-entropy to send through the job's backward pass, and the gradient that it should have."""
    examples = [example for example in trial.examples if example.targets]

    def wanted(seed: int | None) -> Tensor:
        return torch.stack([trial.alone.gradient(each, trial.base.from_hidden, seed) for each in examples]).sum(0)

    return partial(cross_entropy, targets=trial.targets.wanted), wanted


def check_gradients(trial: Trial, loss: Callable[[Graph], Tensor], wanted: list[Sketches]) -> Result:
    """The gradient of `loss` must be one of the `wanted` ones."""
    measure = partial(_compare_gradients, trial, loss, wanted)
    compared = measure()
    answer = compared.comparison.answer_for_gradients
    if answer is Answer.DIFFERENT:
        return Result("gradients", [_explain_gradients(trial, compared, measure)])
    if answer is Answer.CANNOT_TELL or not compared.wanted.any():
        return Result("gradients", [finding("blind", "The gradients are zero, or lost in rounding.")])
    error = float((compared.found - compared.wanted).norm() / compared.wanted.norm())
    return Result("gradients", measured={"gradient_error": error})


def _compare_gradients(trial: Trial, loss: Callable[[Graph], Tensor], options: list[Sketches]) -> _Compared:
    found = trial.gradient(loss)
    alone = min(options, key=lambda option: float((option(None) - found).norm()))
    wanted = alone(None)

    def noise() -> Iterator[NDArray]:
        """The cheapest first. Rerunning the examples alone takes a backward pass for each, but a survey shares it."""
        of_batch = iter(Noise(found, partial(trial.gradient, loss), 8 if has_experts(trial.job.model) else 1))
        if not trial.job.only_small_gradients:
            yield next(of_batch)
        yield token_errors(alone(0), wanted)
        yield from of_batch

    return _Compared(found, wanted, compare(found, wanted, noise()))


def _explain_gradients(trial: Trial, compared: _Compared, again: Callable[[], _Compared]) -> Finding:
    job, model = trial.job, trial.job.model
    names = list(GradientSketches(model, job.only_small_gradients).watched)
    # The differing parameter nearest the output is where the backward pass first goes wrong.
    layer = names[int(np.flatnonzero(compared.comparison.differs)[-1])].rpartition(".")[0]
    checkpointed = [module for module in model.modules() if getattr(module, "gradient_checkpointing", None) is True]
    if checkpointed and model.training:
        try:
            with overridden(checkpointed, gradient_checkpointing=False):
                if again().comparison.answer is not Answer.DIFFERENT:
                    return finding("recomputation", f"{compared} Without checkpointing they are right.", layer)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    return finding("gradients_differ", str(compared), layer)


# Precision: the logic was judged in fp32. Is the batch also right in the job's own dtype and kernel?


def check_precision(wide: Trial, narrow: Trial, with_gradients: bool) -> Result:
    """`wide` is the batch's trial in fp32, which passed. `narrow` is the same batch in the job's own precision."""
    difference = narrow.diff(measure=True)
    if not (leaks := check_isolation(narrow, difference, explains=True, measures_mask=False)).passed:
        return Result("precision", leaks.findings, measured=leaks.measured)
    if difference:
        evidence = f"Logits differ from the alone run by up to {difference.gap:.3g}."
        return Result("precision", [finding("precision", evidence, difference.first_layer(), difference.tokens)])
    notes = ["In the job's own precision, rounding alone moves the logits so much that only a gross fault would show."]
    notes *= difference.cannot_tell
    if not with_gradients:
        return Result("precision", notes=notes)

    (loss, alone), truth = surrogate_loss(narrow), surrogate_loss(wide)[1](None)
    noise = [token_errors(alone(None), truth), np.array([torch.finfo(narrow.base.dtype).eps / 2])]
    comparison = compare(narrow.gradient(loss), truth, noise)
    if comparison.differs.mean() > 0.5:
        error, when_alone = np.median(comparison.errors), np.median(comparison.noise)
        evidence = f"A typical gradient lies {error:.2g} from its value in fp32, and {when_alone:.2g} when alone."
        return Result("precision", [finding("precision", evidence)])
    return Result("precision", notes=notes)


# NEFTune: its noise is scaled by one over the root of the row's length, so packing weakens it.


def check_neftune(trial: Trial, alpha: float) -> Result:
    """Padding weakens the noise as well, to what the longest example gets. That is how NEFTune is defined."""
    packed = _neftune_noise(trial.job.model, trial.observe, alpha)
    lengths = [len(example) for example in trial.examples]
    if len(packed) == trial.located.ids.size:
        packed = packed[torch.from_numpy(trial.located.owners >= 0)]
    found = _strength(packed)

    # The noise's variance goes with 1 / length, so one alone run tells the strength at any length.
    longest = max(trial.examples, key=len)
    runs = (partial(trial.alone.call, longest.as_inputs(), seed=seed) for seed in range(4))
    alone = [_strength(_neftune_noise(trial.job.model, run, alpha)) for run in runs]
    when_alone = alone[0] * (len(longest) / np.mean(lengths)) ** 0.5
    when_padded = alone[0] * (len(longest) / trial.located.width) ** 0.5
    nearest = when_alone if trial.located.shares_rows else float(np.clip(found, when_padded, when_alone))
    others = [nearest * rerun / alone[0] for rerun in alone[1:]]
    if is_same_number(found, nearest, torch.bfloat16, others):
        return Result("neftune")
    evidence = f"The noise has {found / when_alone:.0%} of the strength that the examples get alone."
    return Result("neftune", [finding("neftune", evidence)])


def _strength(noise: Tensor) -> float:
    return float(noise.square().mean().sqrt())


def _neftune_noise(model: Any, run: Callable[[], Any], alpha: float) -> Tensor:
    """What NEFTune adds to the input of the first layer: (tokens, width)."""

    def first_input(strength: float) -> Tensor:
        seen = []

        def on_layer(_: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            hidden = args[0] if args else kwargs["hidden_states"]
            seen.append(hidden.detach().flatten(0, 1).flatten(1)[:, :256].float().cpu())

        layer = layers_of(model)[0]
        at_strength = overridden([embeddings_of(model)], neftune_noise_alpha=strength)
        with at_strength, layer.register_forward_pre_hook(on_layer, with_kwargs=True):
            run()
        return torch.cat(seen)

    return first_input(alpha) - first_input(alpha * 1e-9)
