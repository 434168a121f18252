"""Attention that stays inside each example, and never builds a mask for the whole row.

`spans` turns a row into runs of queries and keys. A `kernel` computes them: one of the fused ones in `flash`, or
`sdpa`, which runs anywhere. `choosing` picks the kernel, and `operator` wraps it for `torch.compile`.
"""
