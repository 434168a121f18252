"""The user's hooks in a step. A pass calls each once for several micro-batches, so none may compute anything."""

import numpy as np
import torch
from torch import nn

from ...models import hooks, internals
from ...models.state import undisturbed
from ...segments import Segments
from ..running.watching import HookWatch
from .passes import Body

_TRIAL_ROW = np.zeros(2, np.int64)


def has_gradient_hooks(model: nn.Module) -> bool:
    return any(hooks.is_users(hook) for weight in model.parameters() for hook in internals.gradient_hooks(weight))


def a_hook_computes(body: Body) -> bool:
    """One that only looked so far may be switched on at any time. So each is watched as it runs on two tokens."""
    own, watch = body.call.scan.hooks, HookWatch()
    if not body.call.on_any_rank(own):
        return False
    with (
        torch.compiler.set_stance("force_eager"),
        undisturbed(body.request.module),
        hooks.forgetting(own),
        hooks.replaced(own, watch.call),
    ):
        body.run(_TRIAL_ROW, Segments([len(_TRIAL_ROW)]), exchange=None, with_graph=False)
    return body.call.on_any_rank(watch.is_active)
