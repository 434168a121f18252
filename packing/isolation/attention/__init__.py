"""Attention that stays inside each example, and never builds a mask for the whole row.

`spans` turns a row into runs of queries and keys. A `kernel` computes them: one of the fused ones in `flash`, or
`sdpa`, which runs anywhere, on `stacks` of spans. `choosing` picks the kernel, `proof` tries a fused one before its
first use, and `operator` wraps it for `torch.compile`.
"""
