"""Set-ups to measure the detector on.

`setups` builds correct ones, `faults` mutates them, `truth` judges them by brute force, and `generator` draws them.
`other_kinds` are those that are no row of examples in a transformers language model.
"""
