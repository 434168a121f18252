"""The `packing-lab` command."""

import os
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from .server.hosting import DEFAULT_MODEL, Hosting, is_public, on_zero_gpu


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(
        prog="packing-lab",
        description="Start the Packing Lab app.",
        epilog="GRADIO_SERVER_NAME, GRADIO_SERVER_PORT and Gradio's other environment variables apply.",
    )
    model = os.environ.get("PACKING_LAB_MODEL", DEFAULT_MODEL)
    parser.add_argument("--model", default=model, help=f"a Hub id or a folder (default: {model})")
    parser.add_argument("--public", action="store_true", help="treat visitors as strangers, also on loopback")
    share = os.environ.get("GRADIO_SHARE", "").lower() == "true"
    parser.add_argument("--share", action="store_true", default=share, help="open a public link, in public mode")
    args = parser.parse_args(argv)
    hosting = Hosting(args.public or is_public(os.environ), args.model, args.share)
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
    if hosting.public:
        os.environ["USE_HUB_KERNELS"] = "0"
    if on_zero_gpu():
        import_module("spaces")  # it patches torch, so it must come first
    print("Starting Packing Lab" + (" in public mode." if hosting.public else "."), flush=True)
    from .server.serving import serve

    serve(hosting)
