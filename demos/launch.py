"""The `packing-lab` command."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from packing.lab import DEVICE_HELP, PackingError

from .hardware import command as gpu_command
from .server.hosting import DEFAULT_MODEL, Hosting, can_limit_memory, is_public, on_zero_gpu


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["gpu"]:
            sys.exit(gpu_command.main(words[1:]))
        _start_app(words)
    except PackingError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _start_app(argv: Sequence[str]) -> None:
    parser = ArgumentParser(
        prog="packing-lab",
        description="Start the Packing Lab app. `packing-lab gpu` checks and times it on this machine's accelerator.",
        epilog="GRADIO_SERVER_NAME, GRADIO_SERVER_PORT and Gradio's other environment variables apply.",
    )
    model = os.environ.get("PACKING_LAB_MODEL", DEFAULT_MODEL)
    parser.add_argument("--model", default=model, help=f"a Hub id or a folder (default: {model})")
    parser.add_argument("--public", action="store_true", help="treat visitors as strangers, also on loopback")
    share = os.environ.get("GRADIO_SHARE", "").lower() == "true"
    parser.add_argument("--share", action="store_true", default=share, help="open a public link, in public mode")
    parser.add_argument("--device", default="auto", help=DEVICE_HELP)
    args = parser.parse_args(argv)
    hosting = Hosting(args.public or is_public(os.environ), args.model, args.share, args.device)
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
    if hosting.public and not can_limit_memory():
        raise PackingError(
            "This system cannot limit the memory that a stranger's checkpoint takes, so the app is not offered to "
            "others from here. Host it on Linux, or leave out --public, --share and Gradio's variables for them."
        )
    if hosting.public:
        os.environ["USE_HUB_KERNELS"] = "0"
    if on_zero_gpu():
        import_module("spaces")  # it patches torch, so it must come first
    print("Starting Packing Lab" + (" in public mode." if hosting.public else "."), flush=True)
    from .page.serving import serve

    serve(hosting)
