"""A tree of shared prefixes, a classifier and a plain `nn.Module`, each right or with one named fault."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from .setups import IGNORE, VOCABULARY, untouched_model

Features = list[dict[str, list[int]]]
_TEXTS = ([9, 8, 7, 6, 5, 2], [9, 8, 7, 30, 31, 32, 33, 2], [40, 41, 2])


class _Kind:
    def __init__(self, fault: str | None, precision: str) -> None:
        self.fault = fault
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.model = self.new_model().eval().to(torch.bfloat16 if precision == "bf16" else torch.float32)

    def new_model(self) -> Any:
        return untouched_model("llama", lora=False)

    def collate(self, features: Features) -> dict[str, Any]:
        raise NotImplementedError

    def forward(self, model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        raise NotImplementedError

    def alone(self, ids: Tensor) -> Tensor:
        """What one example adds to the sum that the batch's loss is."""
        return functional.cross_entropy(self.model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")

    def error(self) -> float:
        found = self.forward(self.model, self.collate([{"input_ids": ids, "labels": ids} for ids in _TEXTS]))["loss"]
        wanted = torch.stack([self.alone(torch.tensor(ids)) for ids in _TEXTS]).sum()
        return float((found / wanted - 1).abs().detach())


class Tree(_Kind):
    def collate(self, features: Features) -> dict[str, Any]:
        places: dict[tuple[int, ...], int] = {}
        targets = []
        for feature in features:
            ids = feature["input_ids"]
            path = [places.setdefault(tuple(ids[: end + 1]), len(places)) for end in range(len(ids))]
            targets += [pair for pair in zip(path, feature["labels"][1:], strict=False) if pair[1] != IGNORE]
        if self.fault == "a shared target counts once":
            targets = list(dict.fromkeys(targets))
        return {"input_ids": torch.tensor([[key[-1] for key in places]]), "prefixes": list(places), "pairs": targets}

    def forward(self, model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        prefixes = batch["prefixes"]
        allowed = torch.zeros(len(prefixes), len(prefixes), dtype=torch.bool)
        places = {prefix: place for place, prefix in enumerate(prefixes)}
        for place, prefix in enumerate(prefixes):
            allowed[place] = allowed[places.get(prefix[:-1], place)]
            allowed[place, place] = True
        if self.fault == "branches see each other":
            first = torch.tensor([prefix[0] for prefix in prefixes])
            allowed = (first[:, None] == first).tril()
        positions = torch.tensor([[len(prefix) - 1 for prefix in prefixes]])
        logits = model(batch["input_ids"], allowed[None, None], positions, use_cache=False).logits
        slots, labels = torch.tensor(batch["pairs"], dtype=torch.long).reshape(-1, 2).T
        return {"logits": logits, "loss": functional.cross_entropy(logits[0, slots].float(), labels, reduction="sum")}


class Classifier(_Kind):
    def new_model(self) -> Any:
        config = untouched_model("llama", lora=False).config
        config.num_labels, config.pad_token_id = 3, 0
        return transformers.LlamaForSequenceClassification(config)

    def collate(self, features: Features) -> dict[str, Any]:
        rows = [torch.tensor(feature["input_ids"]) for feature in features]
        padding = 5 if self.fault == "the score is read from padding" else 0
        mask = nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        return {"input_ids": nn.utils.rnn.pad_sequence(rows, True, padding), "attention_mask": mask}

    def forward(self, model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        logits = model(**batch).logits
        return {"logits": logits, "loss": logits.float().logsumexp(1).sum()}

    def alone(self, ids: Tensor) -> Tensor:
        return self.model(ids[None]).logits.logsumexp(1).sum()


class _SmallTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positions, self.tokens = nn.Embedding(256, 32), nn.Embedding(VOCABULARY, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, ids: Tensor, positions: Tensor, allowed: Tensor) -> Tensor:
        return self.head(self.block(self.tokens(ids) + self.positions(positions), ~allowed))


class PlainModule(_Kind):
    """Its collator shifts the labels and leaves each last token out, as nanoGPT's does."""

    def new_model(self) -> Any:
        return _SmallTransformer()

    def collate(self, features: Features) -> dict[str, Any]:
        columns = {
            "x": [token for feature in features for token in feature["input_ids"][:-1]],
            "y": [label for feature in features for label in feature["labels"][1:]],
            "positions": [position for feature in features for position in range(len(feature["input_ids"]) - 1)],
        }
        return {name: torch.tensor([values]) for name, values in columns.items()}

    def forward(self, model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        positions = batch["positions"]
        segments = (positions[0] == 0).cumsum(0) * (self.fault != "a plain module has no mask")
        if self.fault == "a plain module's positions run on":
            positions = torch.arange(positions.numel())[None]
        logits = model(batch["x"], positions, (segments[:, None] == segments).tril())
        return {"logits": logits, "loss": functional.cross_entropy(logits[0].float(), batch["y"][0], reduction="sum")}

    def alone(self, ids: Tensor) -> Tensor:
        causal = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
        logits = self.model(ids[None], torch.arange(len(ids))[None], causal)
        return functional.cross_entropy(logits[0, :-1], ids[1:], reduction="sum")


KINDS = (Tree, Classifier, PlainModule)
FAULTS = {
    "a shared target counts once": Tree,
    "branches see each other": Tree,
    "the score is read from padding": Classifier,
    "a plain module has no mask": PlainModule,
    "a plain module's positions run on": PlainModule,
}
