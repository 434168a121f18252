"""The flags of `packing-lab gpu`."""

import os
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from packing import lab

from ..state.samples import samples

PARTS = {
    "kernels": "packing.measure.machine_checks:kernel_checks",
    "step": "packing.measure.machine_checks:step_checks",
    "trainer": "packing.measure.machine_checks:trainer_checks",
    "views": f"{__package__}.views:checks",
}


def main(argv: Sequence[str]) -> int:
    parser = ArgumentParser(
        prog="packing-lab gpu",
        description="Check and time the kernels, a training step, a trainer and the app's views on this machine's "
        "accelerator. Without one, it rehearses at a small size on the CPU.",
        epilog="Attach DIR/report.json to a bug, or open it in the app's Speed view. Exit code: 1 if a check failed.",
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("-o", "--output", type=Path, default="gpu-report", metavar="DIR", help="default: gpu-report")
    parser.add_argument("--device", default="auto", help=lab.DEVICE_HELP)
    parser.add_argument("--model", help="a Hub id or a folder; default: a random one of SmolLM2-135M's shape")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}.")
    if args.model is None:
        os.environ["HF_HUB_OFFLINE"] = "1"  # it is read when transformers is imported

    with lab.Setup.of(args.device, args.model, [sample.text for sample in samples().values()]) as setup:
        report = lab.run_parts(PARTS, args.parts or list(PARTS), args.output, setup)
    print(f"\n{report}")
    return int(report.has_failed)
