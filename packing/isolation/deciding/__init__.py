"""Experiments on a model, which return the policy under which it is exact. They never go by a model's name.

`search` tries policies from the fastest to the safest. `modules` finds the modules that must be cut, `comparing`
checks the whole model against the examples alone, and `watch` sees faults that only a long row would show.
"""
