"""The learner's rules as code to keep. It is written from the checked trees, so it holds nothing that was typed."""

from collections.abc import Mapping
from typing import Any

from .language import CONSTANTS, Rule

_COLLATOR = '''\
import torch


def collate(features, dtype=torch.float32{constants}):
    """Examples -> one packed row, for model(**batch). dtype is the model's.{layout}"""
    token = torch.cat([torch.as_tensor(f["input_ids"]) for f in features])
    lengths = torch.tensor([len(f["input_ids"]) for f in features])
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    example = torch.arange(len(lengths)).repeat_interleave(lengths)
    i = torch.arange(len(token))
    q, k = i[:, None], i[None, :]

    may_read = {may_read}
    position = {position}
    label = {label}

    # A token that has no loss in its example, such as a prompt's, gets none here.
    given = torch.cat([torch.as_tensor(f.get("labels", f["input_ids"])) for f in features])
    label = torch.where(given == -100, -100, label)
    # The mask is added to the scores: 0 is open, and a very negative number is closed.
    mask = torch.zeros(len(i), len(i), dtype=dtype).masked_fill(~may_read, torch.finfo(dtype).min)
    return {{
        "input_ids": token[None],
        "position_ids": position[None],
        "labels": label[None],
        "attention_mask": mask[None, None],
        "use_cache": False,
    }}
'''
_PREFIX_LAYOUT = "\n\n    Only the first example holds the prefix. Leave it out of the others.\n    "
_MASK_MOD = '''\
import torch
from torch.nn.attention.flex_attention import create_block_mask


def block_mask(token, cu_seqlens{constants}):
    """For flex_attention(query, key, value, block_mask=...), on one row. Both tensors are on its device."""
    example = torch.repeat_interleave(cu_seqlens.diff())

    def mask_mod(batch, head, q, k):
        return {may_read}

    return create_block_mask(mask_mod, None, None, len(token), len(token), token.device)
'''


def collator(rules: Mapping[str, Rule], given: Mapping[str, Any]) -> str:
    lines = {name: _as_tensor(rule, "q" if name == "may_read" else "i") for name, rule in rules.items()}
    names = set().union(*(rule.names for rule in rules.values()))
    layout = _PREFIX_LAYOUT if "prefix" in names else ""
    return _COLLATOR.format(constants=_arguments(names, given), layout=layout, **lines)


def mask_mod(rule: Rule, given: Mapping[str, Any]) -> str:
    return _MASK_MOD.format(constants=_arguments(rule.names, given), may_read=_as_tensor(rule, "q"))


def _arguments(names: set[str], given: Mapping[str, Any]) -> str:
    """The constants that the rules use. Their defaults are the exercise's values."""
    return "".join(f", {name}={given[name]}" for name in CONSTANTS if name in names)


def _as_tensor(rule: Rule, index: str) -> str:
    """A rule that is the same for all tokens still has to give a value for each."""
    if rule.names & {"q", "k", "i"}:
        return rule.source
    return f"({rule.source}) & ({index} >= 0)" if rule.is_condition else f"({rule.source}) + 0 * {index}"
