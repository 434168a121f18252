"""Kept so that isolated models pickled in format version 1 still load: they name this function."""


def examine() -> None:
    """Never called. Such a model gets a new policy at its first packed call."""
