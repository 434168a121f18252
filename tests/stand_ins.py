"""The GPU's attention kernels on a CPU. Each enforces and follows its documented contract, flaws included."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

from packing.isolation.attention import choose


def varlen(q, k, v, q_offsets, k_offsets, most_q, most_k, scale, causal, window, softcap=0.0, tile=1, dropout=0.0):
    """Masks are aligned at the bottom right. Values are loaded in whole tiles, and those past the end get weight 0."""
    assert q.ndim == 3 and q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    for offsets, most, tensor in ((q_offsets, most_q, q), (k_offsets, most_k, k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and tensor.stride(-1) == 1
        assert offsets[0] == 0 and offsets[-1] == len(tensor) and type(most) is int and most == offsets.diff().max()
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    left, right = (len(k) if side < 0 else side for side in window)
    parts = []
    with torch.autocast(q.device.type, enabled=False):
        for (a, b), (c, d) in zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True):
            scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), k[c:d].float()) * scale
            scores = torch.tanh(scores / softcap) * softcap if softcap else scores
            diagonal = (d - c) - (b - a)
            seen = scores.new_ones(b - a, d - c).tril(diagonal + (0 if causal else right)).triu(diagonal - left).bool()
            weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
            weights = torch.nn.functional.dropout(weights, dropout)
            past_the_end = v[d : d + -(d - c) % tile].detach().float().sum(0)
            parts.append(torch.einsum("hqk,khd->qhd", weights, v[c:d].float()) + 0 * past_the_end)
    return torch.cat(parts).to(q.dtype)


def flash_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, tile=1, **options):
    assert not (dropout_p and options["softcap"])
    chosen = [options.pop(name) for name in ("softmax_scale", "causal", "window_size", "softcap")]
    assert not options
    return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *chosen, tile, dropout_p)


def flash_3(q, k, v, *, max_seqlen_q, **options):
    assert "dropout_p" not in options
    return flash_2(q, k, v, max_seqlen_q=max_seqlen_q, tile=16, **options), "the log-sum-exp"


def flash_4(q, k, v, *, max_seqlen_q, window_size, **options):
    """Its fourth positional argument is not the offsets, and None is its word for no window."""
    assert -1 not in window_size
    window = [-1 if side is None else side for side in window_size]
    return flash_3(q, k, v, max_seqlen_q=max_seqlen_q, window_size=window, **options)


def torch_flash(q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, **options):
    window = options.pop("window_size_left"), options.pop("window_size_right")
    chosen = options.pop("scale"), is_causal, window
    output = varlen(q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, *chosen, dropout=dropout_p)
    assert not options and not return_debug_mask
    return output, "the log-sum-exp", "the random state", "unused", "the debug mask"


STAND_INS = {
    "flash_attention_3": flash_3,
    "flash_attention_4": flash_4,
    "flash_attention_2": flash_2,
    "torch_varlen": torch_flash,
}
PACKAGES = {
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn.cute",
}


def pretend_gpu(monkeypatch, capability, *installed):
    monkeypatch.setattr(choose, "gpu_capability", lambda _: capability)
    monkeypatch.setattr(choose, "KERNELS", {name: type(choose.KERNELS[name])() for name in choose.KERNEL_NAMES})
    for name, package in PACKAGES.items():
        module = SimpleNamespace(flash_attn_varlen_func=STAND_INS[name]) if name in installed else None
        monkeypatch.setitem(sys.modules, package, module)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: "torch_varlen" in installed)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", torch_flash)
