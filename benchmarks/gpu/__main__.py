import os
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

from .. import gpu

PARTS = {name: f"{gpu.__name__}.{name}" for name in ("kernels", "step", "trainer", "views")}


def main() -> int:
    parser = ArgumentParser(f"python -m {gpu.__name__}", None, gpu.__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for report.json")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}.")

    os.environ["HF_HUB_OFFLINE"] = "1"  # it is read when transformers is imported
    from .running import run_parts

    report = run_parts(PARTS, args.parts or list(PARTS), args.output)
    print(f"\n{report}")
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
