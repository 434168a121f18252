"""Why a loss is wrong although the logits are right."""

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch
from ...errors import count
from ..catalogue import finding
from ..report import Finding
from ..running.observe import Graph
from ..running.trial import Trial

_PROJECTIONS = 64


def crossing_loss(trial: Trial) -> list[Finding]:
    """Replace every other example and its labels, and see whether the loss then pulls differently on the rest."""
    if len(trial.examples) < 2 or (before := _pull(trial, trial.batch)) is None:
        return []
    for parity in (1, 0):
        sources = trial.in_batch_order[parity::2]
        after = _pull(trial, _with_other_examples(trial, sources))
        tokens = []
        for index, example in enumerate(trial.examples):
            if after is not None and index not in sources and len(places := trial.found.intact(index)):
                differs = trial.alone.compare(after[places], before[places], example).differs
                tokens += [(index, position) for position in np.flatnonzero(differs).tolist()]
        if tokens:
            evidence = f"Replacing other examples changed what {count(len(tokens), 'token')} are trained towards."
            return [finding("loss_crosses", evidence, tokens=tokens)]
    return []


def _with_other_examples(trial: Trial, sources: tuple[int, ...]) -> Batch:
    batch = trial.with_other_tokens(trial.own_places(sources))
    new_ids = batch[trial.found.key].flatten()
    changed = new_ids != torch.from_numpy(trial.found.ids.ravel())
    if trial.targets.come_shifted:
        new_ids, changed = new_ids.roll(-1), changed.roll(-1)
    if (name := trial.targets.name) is not None:
        labels = batch[name].cpu().flatten()
        batch[name] = torch.where(changed & (labels >= 0), new_ids, labels).view(batch[name].shape)
    return batch


def _pull(trial: Trial, batch: Batch) -> Tensor | None:
    """The gradient of the loss with respect to each token's outputs, projected on a few fixed directions."""
    pulls = []

    def backward(graph: Graph) -> None:
        if graph.loss is not None and (pull := graph.pull(graph.loss)) is not None:
            directions = torch.randn(pull.shape[1], _PROJECTIONS, generator=torch.Generator().manual_seed(0))
            pulls.append(torch.cat([part.float() @ directions.to(pull.device) for part in pull.split(256)]).cpu())

    trial.observe(batch, backward=backward)
    return pulls[0] if pulls else None
