"""Losses by example, and what Trainer needs."""

from .losses import EqualExampleWeight, example_losses

__all__ = ["EqualExampleWeight", "example_losses"]
