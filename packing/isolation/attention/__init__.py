"""Attention that stays inside each example, and never builds a mask for the whole row.

`kernel` has the interface, and turns a row into *spans*: runs of queries, each with its keys. `flash` has the fused GPU
kernels, and `sdpa` the one that runs anywhere. `choose` picks one, and `operator` wraps it for `torch.compile`.
"""
