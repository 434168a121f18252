"""Set-ups to measure the detector on.

`setups` builds correct ones, `faults` mutates them, `truth` judges them by brute force, and `generator` draws them.
"""
