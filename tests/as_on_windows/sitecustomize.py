"""With this folder on PYTHONPATH, Python lacks what only POSIX has. It shows what starts on Windows, and no more."""

import builtins
import mmap
import multiprocessing
import os
import signal
import subprocess  # noqa: F401 - the standard library keeps its POSIX parts, as it has others for Windows
import sys

OURS = ("packing", "demos", "packing_lab", "__main__")
MODULES = {"resource", "fcntl", "pwd", "grp", "termios", "pty"}
NAMES = {
    os: "fork killpg setsid getpgid getuid geteuid pread posix_fadvise sched_getaffinity sysconf nice mkfifo uname",
    signal: "SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGWINCH SIGKILL SIGALRM SIGCHLD SIGPIPE alarm pthread_sigmask",
    mmap: "MADV_RANDOM MADV_NORMAL MAP_PRIVATE PROT_READ",
    multiprocessing: "",
    sys: "",
}
real_import = builtins.__import__


class Without:
    """A module as this project's code sees it. Other packages would need more of Windows, and see the real one."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name in NAMES[self._module].split():
            raise AttributeError(f"Windows has no {name}")
        if name == "Signals":
            return {each.name: each for each in signal.Signals if hasattr(self, each.name)}
        return {"platform": "win32", "get_context": only_spawn}.get(name) or getattr(self._module, name)


def only_spawn(method="spawn"):
    if method != "spawn":
        raise ValueError(f"Windows cannot {method}")
    return multiprocessing.get_context(method)


def importing(name, globals=None, locals=None, fromlist=(), level=0):
    is_ours = not level and str((globals or {}).get("__name__")).partition(".")[0] in OURS
    if is_ours and name in MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}")
    module = real_import(name, globals, locals, fromlist, level)
    return Without(module) if is_ours and name == module.__name__ and module in NAMES else module


builtins.__import__ = importing
