"""Are each example's logits those that it gets alone?"""

import numpy as np
import torch

from ...errors import count
from ...reference import judge, token_errors
from ..catalogue import finding
from ..causes.differences import explain_difference
from ..report import Finding
from ..results import Result
from ..running.alone import rounded
from ..running.trial import Effect, Trial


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
    errors = token_errors(scores, wanted)
    if not judge(errors, np.zeros_like(errors)).differs.any():
        return []
    with rounded(0):
        rerun = torch.cat([trial.alone.call(example.as_inputs()).scores for example in examples])  # type: ignore[misc]
    differs = judge(errors, token_errors(rerun, wanted)).differs
    evidence = f"Those of {count(int(differs.sum()), 'example')} are off by up to {(scores - wanted).abs().max():.3g}."
    return [finding("scores_differ", evidence)] if differs.any() else []


def measure_impact(trial: Trial) -> dict[str, float]:
    """How far the set-up moves the predictions on real examples."""
    owners, positions = trial.found.owners[trial.sampled], trial.found.positions[trial.sampled]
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
