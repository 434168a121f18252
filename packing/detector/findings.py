"""What a check can find: each cause in plain words, and the verdict that the findings make together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import PackingError, brief
from ..models.devices import is_out_of_memory

WORST_FIRST = ("leaks", "differs", "inconclusive")


@dataclass
class Finding:
    code: str  # stable; a key of `CAUSES`
    verdict: str  # what it alone would make of the report
    cause: str
    evidence: str
    layer: str | None = None  # the first module whose output is affected
    tokens: list[tuple[int, int]] = field(default_factory=list)  # the first affected: (example, position)

    def __str__(self) -> str:
        parts = [self.cause, self.evidence]
        if self.layer:
            parts.append(f"First layer affected: {self.layer}.")
        if self.tokens:
            parts.append(f"First tokens affected: {describe_tokens(self.tokens)}.")
        return " ".join(parts)


def describe_tokens(tokens: list[tuple[int, int]]) -> str:
    """
    >>> describe_tokens([(1, 0), (1, 1), (3, 7)])
    'example 2 at position 0, 1; example 4 at position 7'
    """
    examples = dict.fromkeys(example for example, _ in tokens)
    return "; ".join(f"example {e + 1} at position {', '.join(str(p) for x, p in tokens if x == e)}" for e in examples)


@dataclass(frozen=True)
class Result:
    check: str  # blank if it only carries notes or measurements
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    measured: Mapping[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not self.findings


def noted(text: str) -> Result:
    return Result("", notes=[text])


def verdict_of(findings: Iterable[Finding]) -> str:
    """A leak outweighs any other fault, and a fault outweighs a doubt. Only with none of them is it exact."""
    verdicts = {found.verdict for found in findings}
    return next((verdict for verdict in WORST_FIRST if verdict in verdicts), "exact")


def findings_of(results: Iterable[Result]) -> list[Finding]:
    """The first of each code, with the worst in front."""
    first: dict[str, Finding] = {}
    for found in (found for result in results for found in result.findings):
        first.setdefault(found.code, found)
    return sorted(first.values(), key=lambda found: WORST_FIRST.index(found.verdict))


def outcomes(results: Sequence[Result]) -> dict[str, str]:
    """Each check that ran -> "pass", "fail" or "unknown", over all cases."""
    words = {"exact": "pass", "inconclusive": "unknown", "leaks": "fail", "differs": "fail"}
    checks = dict.fromkeys(result.check for result in results if result.check)
    return {check: words[verdict_of(findings_of(each for each in results if each.check == check))] for check in checks}


def could_not_run(check: str, error: Exception, what: str = "") -> Result:
    if is_out_of_memory(error):
        return Result(check, [finding("out_of_memory", f"{what} {brief(error)}".strip())])
    if isinstance(error, PackingError):
        why = str(error)
    elif isinstance(error, KeyError):
        why = f"The job looks for a field {error}, which is not in what it was given."
    else:
        why = f"The job raises an error ({brief(error)})."
    return Result(check, [finding("cannot_run", f"{what} {why}".strip())])


def attempt(experiment: Callable[[], Any]) -> Any:
    try:
        return experiment()
    except Exception:  # an experiment that fails to run only explains nothing
        return None


_LEAKS = {
    "no_boundaries": "Nothing tells the model where one example ends: the examples are only joined. "
    "An EOS token between them does not stop attention.",
    "mask_2d": "The batch has a 2D attention_mask. Any such mask, even all ones, stops transformers from "
    "inferring boundaries from the position ids.",
    "cache": "The call makes a key-value cache, as it does unless use_cache=False. With a cache, transformers "
    "does not infer boundaries from the position ids.",
    "segment_ids_as_mask": "The attention_mask holds segment ids (1, 1, 2, 2, ...), but the model casts it to "
    "bool, so it marks no boundaries.",
    "mask_not_additive": "The 4D mask is boolean or holds 0 and 1, but this attention adds it to the scores, so it "
    "blocks nothing, not even later tokens. An additive mask holds 0 and a very negative number.",
    "mask_open": "The 4D attention mask lets some tokens see another example.",
    "recurrent_state": "A recurrent, convolution or linear-attention layer carries its state across the boundary. "
    "No attention mask or position id stops that.",
    "positions_ignored": "This model gives the same logits without position ids, as ALiBi models do, "
    "so they mark no boundary for it.",
    "boundaries_dropped": "The batch has cu_seq_lens, but a layer drops them or its kernel ignores them: "
    "the output is the same without.",
    "flash_rows": "Flash attention infers boundaries from position ids only when the batch is a single row.",
    "boundary_missing": "The position ids or cu_seq_lens miss a boundary, so the model joins two examples.",
    "leak": "One example's tokens change another's outputs. The cause is unknown.",
    "future_tokens": "Later tokens change earlier outputs, which they do not in the example alone.",
}
_DIFFERS = {
    "positions_not_reset": "Position ids do not count from 0 through each example, and this model depends on position.",
    "window_lost": "The model's sliding window or attention chunks are not those of the example alone. "
    "A 4D mask replaces the window, so tokens see further back than they should.",
    "length_dependent_rope": "Dynamic RoPE and LongRoPE pick their frequencies from the longest position in the "
    "batch, so a long example changes its neighbours.",
    "row_index": "An example's outputs depend on where it stands in the row.",
    "inner_special_token": "A special token inside an example, such as the EOS that ends a turn of a conversation, "
    "is taken for a boundary or for padding.",
    "inputs_lost": "The examples hold an input besides their tokens, such as an image, that never reaches the model.",
    "logits_differ": "The logits are not those of the examples run alone. The cause is unknown.",
    "scores_differ": "A classifier's scores are not those that its examples get alone.",
    "offsets": "cu_seq_lens or its max_length does not match the row. Flash attention would mix examples, "
    "or leave the tokens after its last offset uncomputed.",
    "boundary_target": "An example's first token is a target of the example before it. Its label must be -100.",
    "prompt_mask_lost": "The prompt mask is lost: tokens labelled -100 in the examples are trained on.",
    "eos_masked": "EOS is masked, so the model never learns to stop. "
    "Collators that mask padding do this when pad and EOS are one token.",
    "targets_lost": "Some target tokens are masked or carry another token's label.",
    "extra_targets": "The loss covers tokens that are in no example, such as padding or separators.",
    "double_shift": "The labels are shifted twice, by the collator and again in the loss, "
    "so the model learns to predict two tokens ahead.",
    "no_shift": "The labels are never shifted, so the model learns to copy its input.",
    "tokens_lost": "Tokens are cut off: they are in the examples and not in the batch.",
    "example_split": "An example is split across rows, so its later part, such as an answer, loses its prompt.",
    "no_targets": "A row has no target, so its loss is 0 or NaN.",
    "loss_weighting": "The loss is neither the mean nor the sum over the examples' target tokens.",
    "loss_differs": "The logits are right, but the loss is not that of the examples run alone. The cause is unknown.",
    "loss_crosses": "The loss trains one example's tokens on another example's text, "
    "as one that looks two tokens ahead does unless it stops at each boundary.",
    "recomputation": "Gradient checkpointing recomputes a layer differently than it first ran, "
    "as when a mask is in place only during the forward pass.",
    "gradients_differ": "The logits are right, but the gradients are not those of the examples run alone. "
    "The cause is unknown.",
    "precision": "The job is right in fp32, but not in its own precision and kernel.",
    "neftune": "NEFTune's noise is not as strong as for the example alone. It is scaled by the length of the row.",
    "accumulation": "Under gradient accumulation each micro-batch's mean loss counts the same, whatever its "
    "number of targets, so the gradient depends on how a step is split.",
    "accumulation_factor": "The loss has a factor that depends on the number of micro-batches, so the gradient changes "
    "with how a step is split. The trainer divides already: do not divide by the accumulation yourself.",
    "uneven_ranks": "The processes get different numbers of batches, so training will hang or skip examples.",
}
_INCONCLUSIVE = {
    "cannot_run": "The check could not run.",
    "out_of_memory": "The check ran out of memory. Free some, or check a smaller model of this family.",
    "eos_unclear": "The rows run on past an EOS, and nothing says whether it ends an example or a turn of one.",
    "blind": "The check could not have seen a fault.",
    "unexplained": "The check saw a gap that it cannot judge.",
}
CAUSES = {
    code: (verdict, text)
    for verdict, causes in {"leaks": _LEAKS, "differs": _DIFFERS, "inconclusive": _INCONCLUSIVE}.items()
    for code, text in causes.items()
}


def finding(code: str, evidence: str, layer: str | None = None, tokens: list[tuple[int, int]] | None = None) -> Finding:
    return Finding(code, *CAUSES[code], evidence, layer, (tokens or [])[:8])
