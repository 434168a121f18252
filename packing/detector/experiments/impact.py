"""How far a set-up moves the predictions on real examples."""

import numpy as np
import torch

from .trial import Trial


def measure_impact(trial: Trial) -> dict[str, float]:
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
