"""`packing run`."""

from argparse import Namespace

from ..core.errors import PackingError
from ..launching.processes import run_command


def run(args: Namespace) -> int:
    if not args.job:
        raise PackingError("Put your training command after --, as in: packing run -- python train.py")
    return run_command(args.job, args.capacity)
