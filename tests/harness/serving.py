"""Starting the app in a process of its own, on a free loopback port."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


@contextmanager
def serving(
    command: Sequence[str] = (sys.executable, "app.py"), cwd: Path = ROOT, **environment: str
) -> Iterator[tuple[str, int]]:
    """Gives its address and its process id."""
    port = int(environment.get("GRADIO_SERVER_PORT") or free_port())
    address = {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port)}
    with subprocess.Popen(command, cwd=cwd, env={**os.environ, **address, **environment}) as server:
        try:
            deadline = time.monotonic() + 240
            while not _answers(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The app did not start.")
                time.sleep(0.25)
            yield f"http://127.0.0.1:{port}", server.pid
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(server.pid).children(recursive=True):
                    child.kill()
            server.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _answers(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
