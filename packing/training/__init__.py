"""Whole optimiser steps, in a trainer or in a plain loop, and losses by example."""

from .either import autopack, explain, restore
from .equal_weights import EqualExampleWeight
from .loop import step
from .losses import example_losses

__all__ = ["EqualExampleWeight", "autopack", "example_losses", "explain", "restore", "step"]
