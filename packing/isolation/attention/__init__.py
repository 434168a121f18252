"""The first mechanism: attention that stays inside each example, and never builds a row-by-row mask.

transformers calls `interface`. The model's request for a mask (`masks`) tells what a token may see, `spans` turns
that into runs of queries and keys, and one of the `kernels` computes them. `operator` wraps the kernels for
`torch.compile` and for shared prefixes.
"""
