"""The whole model on one call: its outer part as ever, around a body that is packed."""

from typing import Any

import torch

from ...batch import BOUNDARY_NAMES
from ...errors import PackingError
from . import guard
from .body import run_body
from .call import Call, Passthrough, UnsupportedOnAllRanks
from .inputs import Request
from .padding import zero_loss_without_targets
from .scopes import entered


def run_packed(call: Call, request: Request) -> Any:
    """Run on `call.inputs`, in `call.way`."""
    inputs = dict(call.inputs)
    if request.is_body:  # the user called the body directly, so there is no head
        return run_body(call, request.with_inputs(inputs))

    if call.caller_packed:  # the body finds the boundaries in `call`
        inputs = {name: value for name, value in inputs.items() if name not in BOUNDARY_NAMES}
        inputs = request.accepted(inputs | {"use_cache": False})
        mask = inputs.get("attention_mask")
        if torch.is_tensor(mask) and mask.ndim == 2:  # it may number the examples, and a loss may weigh tokens by it
            inputs["attention_mask"] = (mask != 0).to(mask.dtype)
    with entered(call):
        output = request.run_with(inputs)
    if call.outcome is None and call.caller_packed:
        raise PackingError(guard.BYPASSED)
    if call.outcome is None:
        raise UnsupportedOnAllRanks("its forward does not go through the model's body")
    if call.caller_packed:
        zero_loss_without_targets(output, inputs.get("labels"))
    return output


def run_untouched(call: Call, request: Request) -> Any:
    with entered(Passthrough(call.isolation)):
        return request.run_as_it_came()
