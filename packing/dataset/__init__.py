"""Applying a plan to Arrow data."""

from .packer import pack_dataset

__all__ = ["pack_dataset"]
