"""What is known about an isolated model: what its owner asked for, and what the experiments decided."""

import threading
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import PackingError, warn
from .attention.interface import register
from .attention.spans import AttentionPattern
from .cutting import Cut

ISOLATION = "_packing_isolation"  # the model's attribute that holds its `Isolation`
DECISION = "_packing_decision"  # each module's attribute that holds its `Decision`
_PICKLE_VERSION = 2


@dataclass(frozen=True)
class Wishes:
    """What the model's owner asked for."""

    kernel: str = "auto"
    unpads: bool = False  # padded batches are packed too
    shares: bool = False  # a prefix that examples have in common is computed once


@dataclass(frozen=True)
class Policy:
    """How this model runs a packed row. Each text gives the reason for doing less, and None means no limit."""

    device: str  # the type of device on which it was decided
    per_example: str | None = None  # the whole body runs once per example
    no_sharing: str | None = None
    no_packed_rows: str | None = None  # the model's outer part needs a padded batch
    no_fused_kernel: str | None = None
    whole: Cut = field(default_factory=Cut)  # how to run the body once per example
    passes_positions: bool = True  # false if the model does not number an example's tokens from 0
    passes_token_types: bool = False  # its own default for them is a buffer, which a long row would outgrow
    passes_boundaries: bool = False  # some module has a kernel of its own that takes them
    # Of each kind of mask that the model asks for. None where it must be measured at each call.
    sights: dict[tuple[int, bool], AttentionPattern | None] = field(default_factory=dict)
    too_noisy: bool = False  # the last comparison with the examples alone could not tell


@dataclass(frozen=True)
class Decision:
    """What was decided for one module. It is kept on that module.

    So a copy of the module, such as PEFT makes for `modules_to_save`, takes it along, and a module without one is
    known to be new.
    """

    cut: Cut | None


def cut_of(module: nn.Module) -> Cut | None:
    decision = vars(module).get(DECISION)
    return None if decision is None else decision.cut


@dataclass(frozen=True)
class LastCall:
    slots: int
    real_tokens: int
    computed_tokens: int
    did_less: str | None = None  # why it computed more tokens, or made more passes, than it might have
    kernels: dict[str, str] = field(default_factory=dict)


class Isolation:
    """The state of one isolated model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.wishes = Wishes()
        self.policy: Policy | None = None  # until the model can run
        self.last_call: LastCall | None = None
        self.removed = False
        self.wrapper_problem: str | None = None  # why the wrapper around the model cannot take a packed row
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        self.deciding = threading.RLock()  # held only while the policy is being decided
        self.in_trial = False
        self.ranks_agree = False
        self._said: set[str] = set()
        register()

    @property
    def no_packed_rows(self) -> str | None:
        return self.wrapper_problem or (self.policy.no_packed_rows if self.policy else None)

    def say_once(self, message: str) -> None:
        if not self.in_trial and message not in self._said:
            self._said.add(message)
            warn(message)

    def __getstate__(self) -> dict[str, Any]:
        kept = {
            name: vars(self)[name] for name in ("model", "wishes", "policy", "last_call", "removed", "wrapper_problem")
        }
        return {"version": _PICKLE_VERSION, **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Isolation.__init__(self, state["model"])
        version = state.pop("version", 1)
        if version > _PICKLE_VERSION:
            raise PackingError("This model was saved by a newer release of packing. Upgrade packing to load it.")
        if version == 1:  # its decisions have another form, so they are made again when they are first needed
            self.wishes = Wishes(state["kernel"])
        else:
            vars(self).update(state)


def transformers_model(model: Any) -> Any:
    """The outermost transformers model in `model`, which may be a wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise PackingError(f"Expected a transformers model or a wrapper around one; got {type(model).__name__}.")
    if inner.config.is_encoder_decoder:
        raise PackingError(f"{type(inner).__name__} is an encoder-decoder, which cannot be packed. Use padded batches.")
    return inner


def text_models(model: Any) -> list[nn.Module]:
    """`model` and the transformers models in it that hold the token embeddings, from the outside in."""
    embeddings = model.get_input_embeddings()
    return [
        module for module in model.modules() if isinstance(module, PreTrainedModel) and embeddings in module.modules()
    ]


def bodies(model: Any) -> list[nn.Module]:
    """The *body* is the model without its head. A vision-language model has two: its text decoder is the last."""
    head, candidates = model.get_output_embeddings(), text_models(model)
    return [module for module in candidates[1:] if head not in module.modules()] or candidates[-1:]
