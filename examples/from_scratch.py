"""Sequence packing from nothing, in plain PyTorch. Run it with python.

Packing is right when every example gets the logits and the gradient that it
would get alone. This file packs some examples in three ways, and tests that.
Shapes: T tokens in a row, H attention heads, D numbers in a head.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

IGNORE = -100  # the label that has no loss
USE_FLASH = torch.cuda.is_available() and find_spec("flash_attn") is not None
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def waste(lengths: list[int], rows: int, capacity: int) -> float:
    """The share of the slots that hold no real token."""
    return 1 - sum(lengths) / (rows * capacity)


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """The longest example first, each into the fullest row that has room."""
    rows: list[list[int]] = []  # the indices of each row's examples
    room: list[int] = []  # each row's free slots
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        fitting = [r for r in range(len(rows)) if room[r] >= lengths[index]]
        if not fitting:
            fitting = [len(rows)]
            rows.append([])
            room.append(capacity)
        fullest = min(fitting, key=lambda r: room[r])
        rows[fullest].append(index)
        room[fullest] -= lengths[index]
    return rows


def offsets(lengths: Tensor) -> Tensor:
    """cu_seqlens. Lengths [2, 3] give [0, 2, 5]."""
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def example_ids(lengths: Tensor) -> Tensor:
    """Whose each token is. Lengths [2, 3] give [0, 0, 1, 1, 1]."""
    return torch.arange(len(lengths)).repeat_interleave(lengths)


def causal_mask(size: int) -> Tensor:
    """True where query q may read key k: itself, and all before it."""
    i = torch.arange(size)
    q, k = i[:, None], i[None, :]
    return k <= q


def block_diagonal_mask(lengths: Tensor) -> Tensor:
    """Causal, and only within one example."""
    example = example_ids(lengths)
    same_example = example[:, None] == example[None, :]
    return causal_mask(len(example)) & same_example


def positions(lengths: Tensor) -> Tensor:
    """Lengths [2, 3] give [0, 1, 0, 1, 2]."""
    example, cu_seqlens = example_ids(lengths), offsets(lengths)
    i = torch.arange(len(example))
    return i - cu_seqlens[example]


def labels(tokens: Tensor, lengths: Tensor) -> Tensor:
    """No example's first token is predicted by the example before it."""
    is_first = positions(lengths) == 0
    return torch.where(is_first, IGNORE, tokens)


def collate(examples: list[Tensor]) -> dict[str, Tensor]:
    """Several examples, as one row."""
    tokens = torch.cat(examples)
    lengths = torch.tensor([len(example) for example in examples])
    return {
        "input_ids": tokens,
        "position_ids": positions(lengths),
        "labels": labels(tokens, lengths),
        "mask": block_diagonal_mask(lengths),  # either this,
        "cu_seqlens": offsets(lengths),  # or this
    }


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """q, k and v are (H, T, D), and the mask is (T, T)."""
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = scores.masked_fill(~mask.to(q.device), -torch.inf)
    weights = scores.softmax(-1)
    return weights @ v


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, cu: Tensor) -> Tensor:
    """Each example by itself, from cu_seqlens. There is no mask."""
    if USE_FLASH:
        return flash_attention(q, k, v, cu)
    outputs = []
    for start, end in pairwise(cu.tolist()):
        own = q[:, start:end], k[:, start:end], v[:, start:end]
        outputs.append(F.scaled_dot_product_attention(*own, is_causal=True))
    return torch.cat(outputs, dim=1)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, cu: Tensor) -> Tensor:
    """The same loop in one GPU kernel, which takes (T, H, D) in 16 bits."""
    from flash_attn import flash_attn_varlen_func

    halves = [each.transpose(0, 1).half() for each in (q, k, v)]
    cu, longest = cu.to(q.device), int(cu.diff().max())
    output = flash_attn_varlen_func(*halves, cu, cu, longest, longest, causal=True)
    return output.transpose(0, 1).to(q.dtype)


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits at i are scored against the label at i + 1."""
    targets = labels[1:].to(logits.device)
    return F.cross_entropy(logits[:-1], targets, reduction="sum")


class TinyModel(nn.Module):
    """A transformer. Only its attention lets one token read another."""

    def __init__(self, vocabulary: int = 100, width: int = 32, depth: int = 2) -> None:
        super().__init__()
        self.token = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(256, width)
        self.qkv = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(depth))
        self.mlp = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        device = self.head.weight.device
        x = self.token(tokens.to(device)) + self.position(positions.to(device))
        for qkv, mlp in zip(self.qkv, self.mlp, strict=True):
            q, k, v = qkv(x).view(len(x), 3, 2, -1).permute(1, 2, 0, 3)  # 2 heads
            x = x + attention(q, k, v).transpose(0, 1).flatten(1)
            x = x + mlp(x)
        return self.head(x)


def run(model: nn.Module, row: list[Tensor], way: str) -> tuple[Tensor, Tensor]:
    """One row's logits and labels."""
    batch = collate(row)
    tokens = batch["input_ids"]
    if way == "naive":  # as if the row were one example
        causal = partial(masked_attention, mask=causal_mask(len(tokens)))
        return model(tokens, torch.arange(len(tokens)), causal), tokens
    attention = partial(masked_attention, mask=batch["mask"])
    if way == "cu_seqlens":
        attention = partial(varlen_attention, cu=batch["cu_seqlens"])
    return model(tokens, batch["position_ids"], attention), batch["labels"]


def step(model: nn.Module, rows: list[list[Tensor]], way: str) -> list[Tensor]:
    """The logits, loss and gradient of one training step."""
    results = [run(model, row, way) for row in rows]
    total = torch.stack([summed_loss(*result) for result in results]).sum()
    targets = sum((labels[1:] != IGNORE).sum() for _, labels in results)
    loss = total / targets  # once for the step, and not for each row
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    gradient = torch.cat([each.flatten() for each in gradients])
    logits = torch.cat([logits for logits, _ in results])
    return [logits.detach(), loss.detach(), gradient]


def errors(model: nn.Module, rows: list[list[Tensor]], way: str) -> list[float]:
    """How far the logits, loss and gradient are from the examples alone."""
    alone = [[example] for row in rows for example in row]
    right = step(model, alone, "naive")  # nobody has a neighbour here
    found = step(model, rows, way)
    pairs = zip(found, right, strict=True)
    return [float((a - b).norm() / b.norm()) for a, b in pairs]


def main() -> None:
    torch.manual_seed(0)
    model = TinyModel().to("cuda" if USE_FLASH else "cpu")
    examples = [torch.randint(100, (int(size),)) for size in torch.randint(3, 40, (24,))]
    lengths = [len(example) for example in examples]
    rows = [[examples[index] for index in row] for row in best_fit(lengths, 64)]
    padded, packed = waste(lengths, len(examples), 64), waste(lengths, len(rows), 64)
    print(f"{len(examples)} examples in {len(rows)} rows. Waste falls from {padded:.0%} to {packed:.0%}.")
    rounding = 1e-2 if USE_FLASH else 1e-5  # 16 bits keep 3 digits, and 32 bits keep 7
    for way in ("naive", "mask", "cu_seqlens"):
        logits, loss, gradient = errors(model, rows, way)
        verdict = "PASS" if max(logits, loss, gradient) < rounding else "FAIL"
        print(f"{verdict} {way:<10}  off by: logits {logits:.4%}, loss {loss:.4%}, gradient {gradient:.4%}")


if __name__ == "__main__":
    main()
