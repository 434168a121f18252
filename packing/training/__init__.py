"""Losses by example, and what Trainer needs."""

from .losses import example_losses
from .trainer import EqualExampleWeight

__all__ = ["EqualExampleWeight", "example_losses"]
