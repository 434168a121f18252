"""A part whose checks end in every way that they can."""

import os

from packing.measure.machine import Skipped


def skipped():
    raise Skipped("there is no such kernel")


def checks(setup):
    yield "right", lambda: (True, "fine", {"ratio": 1.0})
    yield "wrong", lambda: (False, "too far", {})
    yield "raises", lambda: 1 / 0
    yield "absent", skipped
    yield "crashes", lambda: os._exit(9)
