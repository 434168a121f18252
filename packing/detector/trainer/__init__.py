"""Checking a `Trainer`: its own loader, collator and training step."""

from .api import check_trainer

__all__ = ["check_trainer"]
