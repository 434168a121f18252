"""Correct ways to pack, written without the library's help, with a place for a fault at each stage."""

import random
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any

import peft
import torch
from torch import Tensor
from torch.nn import functional

import packing
from packing.models.random_models import tiny_model

BOS, EOS, VOCABULARY, CONTEXT = 1, 2, 128, 2048
IGNORE = -100
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"num_hidden_layers": 2},
    "qwen3": {"num_hidden_layers": 2},
    "gpt2": {"n_layer": 2, "n_positions": CONTEXT, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mistral": {"num_hidden_layers": 2, "sliding_window": 40},
    "mixtral": {"num_hidden_layers": 2},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
# How the boundaries reach the model. "held" keeps a 4D mask in a variable that hooks read.
STYLES = {
    "mask": ("llama", "qwen3", "gpt2", "mixtral"),
    "held": ("llama", "qwen3"),
    "positions": ("llama", "qwen3", "gpt2", "mistral", "mixtral"),
    "offsets": tuple(MODELS),
}


@dataclass
class Grid:
    """A batch under construction. Each tensor is (rows, width)."""

    ids: Tensor
    labels: Tensor
    owners: Tensor  # each token's example, or -1
    positions: Tensor
    starts: Tensor  # true where a segment begins


class Fault:
    """Does nothing at any stage. A real fault overrides one of them."""

    def grid(self, grid: Grid) -> None:
        pass

    def mask(self, grid: Grid, allowed: Tensor) -> Tensor:
        return allowed

    def hidden(self, grid: Grid, hidden: Tensor) -> Tensor:
        """The output of the first layer."""
        return hidden

    def loss(self, grid: Grid, logits: Tensor, token_losses: Tensor, loss: Tensor) -> Tensor:
        return loss

    def recomputed_mask(self, grid: Grid, allowed: Tensor) -> Tensor:
        return allowed


@dataclass(frozen=True)
class Options:
    style: str
    architecture: str
    precision: str  # "fp32", "bf16" or "autocast"
    checkpointing: str | None
    lora: bool
    rows: int
    order: str  # "given", "reversed" or "longest first"
    padding: int  # rows are padded to a multiple of this
    pad_left: bool
    pad_token: int
    objective: str  # "plain", "smoothed", "z-loss" or "two ahead"
    returns: str  # "output", "dict" or "tuple"
    reduction: str  # "mean" or "sum"
    shifted: bool  # the collator gives each slot's next token as `targets`, and no `labels`

    def __str__(self) -> str:
        return ", ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))


def draw_options(draw: random.Random, styles: tuple[str, ...] = tuple(STYLES), **fixed: Any) -> Options:
    style = draw.choice(styles)
    drawn = {
        "architecture": draw.choice(STYLES[style]),
        "precision": draw.choice(["fp32"] * 4 + ["bf16", "autocast"]),
        "checkpointing": draw.choice([None, None, "reentrant", "non-reentrant"]),
        "lora": draw.random() < 0.2,
        "rows": draw.choice([1, 1, 2, 3]),
        "order": draw.choice(["given", "given", "reversed", "longest first"]),
        "padding": draw.choice([1, 1, 8, 64]),
        "pad_left": draw.random() < 0.25,
        "pad_token": draw.choice([0, EOS]),
        "objective": draw.choice(["plain"] * 5 + ["smoothed", "z-loss", "two ahead"]),
        "returns": draw.choice(["output", "dict", "tuple"]),
        "reduction": draw.choice(["mean", "mean", "mean", "sum"]),
        "shifted": draw.random() < 0.2,
    }
    return Options(style=style, **{**drawn, **fixed})  # type: ignore[arg-type]


def untouched_model(architecture: str, lora: bool) -> Any:
    model = tiny_model(architecture, bos_token_id=BOS, eos_token_id=EOS, **MODELS[architecture])
    if lora:
        targets = ["c_attn"] if architecture == "gpt2" else ["q_proj", "v_proj"]
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    return model


def token_losses(objective: str, logits: Tensor, labels: Tensor, owners: Tensor) -> Tensor:
    """(rows, width): what each token adds to the loss. It is 0 where the next token is no target."""

    def ahead(steps: int, within_examples: bool = False) -> Tensor:
        targets = functional.pad(labels, (0, steps), value=IGNORE)[:, steps:]
        same = functional.pad(owners, (0, steps), value=-2)[:, steps:] == owners
        return targets.masked_fill(~same, IGNORE) if within_examples else targets

    scores = logits.float().transpose(1, 2)
    smoothing = 0.1 if objective == "smoothed" else 0.0
    losses = functional.cross_entropy(scores, ahead(1), reduction="none", label_smoothing=smoothing)
    if objective == "z-loss":
        losses = losses + 0.01 * scores.logsumexp(1).square() * (ahead(1) != IGNORE)
    if objective == "two ahead":
        losses = losses + 0.3 * functional.cross_entropy(scores, ahead(2, True), reduction="none") * (
            ahead(1) != IGNORE
        )
    return losses


class SetUp:
    """A model with its `collate` and `forward`, as `packing.check` takes them."""

    def __init__(self, options: Options, fault: Fault) -> None:
        self.options, self.fault = options, fault
        self.model = untouched_model(options.architecture, options.lora)
        self._held: tuple[Any, Any] = (None, None)  # the last call's position ids, and its mask
        if options.precision == "bf16":
            self.model.bfloat16()
        if options.checkpointing:
            self.model.train().gradient_checkpointing_enable({"use_reentrant": options.checkpointing == "reentrant"})
        if options.style == "offsets":
            packing.isolate(self.model)
        stacks: list[Any] = [module for module in self.model.modules() if isinstance(module, torch.nn.ModuleList)]
        self._layers = stacks[0]
        for layer in self._layers if options.style == "held" else []:
            layer.self_attn.register_forward_pre_hook(self._put_in_mask, with_kwargs=True)

    def collate(self, features: list[dict[str, list[int]]]) -> dict[str, Any]:
        grid = self._lay_out(features)
        self.fault.grid(grid)
        next_tokens = functional.pad(grid.labels[:, 1:], (0, 1), value=IGNORE)
        labels = {"targets": next_tokens} if self.options.shifted else {"labels": grid.labels}
        return {"input_ids": grid.ids, **labels, "grid": grid}

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        options, grid = self.options, batch["grid"]
        labels = functional.pad(batch["targets"][:, :-1], (1, 0), value=IGNORE) if options.shifted else batch["labels"]
        inputs = {"input_ids": batch["input_ids"], "position_ids": grid.positions, "use_cache": False}
        if options.style == "offsets":
            offsets = functional.pad(grid.starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
            inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        if options.style in ("mask", "held"):
            segments = grid.starts.cumsum(1)
            allowed = self.fault.mask(grid, (segments[:, :, None] == segments[:, None, :]).tril())
            inputs["attention_mask"] = self._additive(allowed)
        if options.style == "held":
            self._held = (grid.positions, inputs["attention_mask"])
            inputs["attention_mask"] = torch.ones_like(grid.ids)

        uses_own_loss = options.objective == "plain" and options.returns == "output"
        autocast = torch.autocast("cpu", torch.bfloat16) if options.precision == "autocast" else nullcontext()
        with autocast, self._after_first_layer(grid):
            output = model(**inputs, **({"labels": labels} if uses_own_loss else {}))
        if options.style == "held":
            self._held = (grid.positions, self._additive(self.fault.recomputed_mask(grid, allowed)))

        losses = token_losses(options.objective, output.logits, labels, grid.owners)
        loss = output.loss if uses_own_loss else losses.sum() / (labels[:, 1:] != IGNORE).sum()
        loss = self.fault.loss(grid, output.logits, losses, loss)
        if options.reduction == "sum":
            loss = loss * (labels[:, 1:] != IGNORE).sum()
        return (loss, output.logits) if options.returns == "tuple" else {"loss": loss, "logits": output.logits}

    def _lay_out(self, features: list[dict[str, list[int]]]) -> Grid:
        options = self.options
        order = list(range(len(features)))
        if options.order == "reversed":
            order.reverse()
        if options.order == "longest first":
            order.sort(key=lambda index: -len(features[index]["input_ids"]))
        rows = [order[first :: options.rows] for first in range(min(options.rows, len(order)))]
        sizes = [sum(len(features[index]["input_ids"]) for index in row) for row in rows]
        shape = (len(rows), -(-max(sizes) // options.padding) * options.padding)
        ids, labels, owners = (torch.full(shape, value) for value in (options.pad_token, IGNORE, -1))
        for row, members in enumerate(rows):
            start = shape[1] - sizes[row] if options.pad_left else 0
            for index in members:
                end = start + len(features[index]["input_ids"])
                ids[row, start:end] = torch.tensor(features[index]["input_ids"])
                labels[row, start + 1 : end] = torch.tensor(features[index]["labels"][1:])
                owners[row, start:end] = index
                start = end
        starts = functional.pad(owners.diff(dim=1) != 0, (1, 0), value=True)
        return Grid(ids, labels, owners, positions_from(starts), starts)

    def _additive(self, allowed: Tensor) -> Tensor:
        dtype = torch.bfloat16 if self.options.precision == "bf16" else torch.float32
        return torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, torch.finfo(torch.bfloat16).min)[:, None]

    def _put_in_mask(self, _: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        positions, mask = self._held
        is_that_call = positions is not None and kwargs.get("position_ids") is positions
        return args, {**kwargs, "attention_mask": mask} if is_that_call else kwargs

    def _after_first_layer(self, grid: Grid) -> Any:
        def change(_: Any, __: Any, hidden: Tensor) -> Tensor:
            rows = hidden.reshape(*grid.ids.shape, -1)  # an isolated model runs all rows as one
            return self.fault.hidden(grid, rows).reshape(hidden.shape)

        return self._layers[0].register_forward_hook(change)


def positions_from(starts: Tensor) -> Tensor:
    index = torch.arange(starts.shape[1]).expand(starts.shape)
    return index - (index * starts).cummax(1).values
