"""Examples or packed rows -> model inputs (`collating`), and from a batch back to its examples (`contents`)."""

from ..labels import Feature
from .collating import BOUNDARY_NAMES, PER_EXAMPLE, Batch, boundary_inputs, collate, pad, to_device
from .contents import unpack

__all__ = [
    "BOUNDARY_NAMES",
    "PER_EXAMPLE",
    "Batch",
    "Feature",
    "boundary_inputs",
    "collate",
    "pad",
    "to_device",
    "unpack",
]
