"""Applying a plan to Arrow data."""

from .rows import pack_dataset

__all__ = ["pack_dataset"]
