"""Deciding which examples go together. Nothing here loads torch.

`plan` packs lengths into rows, with `placements` and `optimal`. `sharing` does so for examples with common prefixes.
`steps` plans the passes of one optimiser step.
"""
