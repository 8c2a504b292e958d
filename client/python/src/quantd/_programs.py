"""Finds and runs quantd and quantctl."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from quantd._errors import Error

_HERE = Path(__file__).absolute().parent


def find(name: str) -> str:
    """In this wheel, in the package that holds this folder, or on the PATH."""
    for folder in (_HERE / "bin", _HERE.parents[1] / "bin"):
        if (folder / name).is_file():
            return str(folder / name)
    if path := shutil.which(name):
        return path
    raise Error(f"this is quantd's client alone, and {name} is not on the PATH")


def environment() -> dict[str, str]:
    """In which quantctl finds this Python, and the `hf` beside it."""
    scripts = sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")
    # That comes first, since its version is the one that the wheel asked for.
    path = os.pathsep.join([scripts[0], *os.get_exec_path(), scripts[1]])
    return {"QUANTD_PYTHON": sys.executable, **os.environ, "PATH": path}


def _become(name: str) -> NoReturn:
    os.execve(_HERE / "bin" / name, [name, *sys.argv[1:]], environment())


def quantd() -> NoReturn:
    """The wheel's command."""
    _become("quantd")


def quantctl() -> NoReturn:
    """The wheel's command."""
    _become("quantctl")
