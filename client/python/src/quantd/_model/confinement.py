"""Holds the worker of a job on a daemon's host to what the operator has allowed.

transformers and datasets open whatever a model's files or a record names, often from native code.
So the kernel does the refusing. The checks here give clear errors, and also keep the libraries'
own files, which the kernel must let be read, from passing for data. base/reach.h has the rules.
"""

import contextlib
import ctypes
import glob
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantd._errors import InvalidArgumentError
from quantd._model import landlock
from quantd._model.request import Request

_PROGRAMS = "/usr /lib /lib64 /bin /sbin"
_SETTINGS = (
    "/etc/ld.so.cache /etc/localtime /etc/os-release /etc/mime.types /etc/hosts /etc/resolv.conf "
    "/etc/nsswitch.conf /etc/gai.conf /etc/ssl/certs /etc/ssl/openssl.cnf /etc/pki/ca-trust "
    "/etc/pki/tls/certs /sys /dev/urandom /dev/random /proc/self /proc/cpuinfo /proc/meminfo "
    "/proc/stat /proc/devices /proc/driver /proc/modules /proc/filesystems /proc/sys"
)
# CUDA names its threads through /proc.
_DEVICES = "/dev/null /dev/zero /dev/nvidia* /proc/self/task"
_OWN_TEXT = Path(__file__).parent / "data/sample.txt"
_CERTIFICATES = "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"


@dataclass
class _Limits:
    # Real paths, all of them.
    places: list[str]
    secrets: list[str]
    # Where models and data may be besides.
    caches: list[str]
    on_hub: bool


_limits: _Limits | None = None


def _is_within(path: str, outers: list[str]) -> bool:
    return any(Path(path).is_relative_to(outer) for outer in outers)


def _is_same(path: str, other: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(path, other)
    return False


def check(address: str) -> None:
    """Refuses data that is out of reach. It is a path, or an address as `datasets` spells one."""
    outermost = address.rpartition("::")[2].removeprefix("file://")
    if _limits is None or outermost.startswith("data:"):
        return
    if re.match(r"\w+://", outermost):
        if _limits.on_hub and outermost.startswith("hf://"):
            return
        raise InvalidArgumentError(f"{outermost}: a remote job fetches nothing that its data names")
    real = os.path.realpath(outermost)
    if not _is_within(real, [*_limits.places, os.path.realpath(_OWN_TEXT)]):
        raise InvalidArgumentError(
            f"{outermost} is, or leads, outside every --data-root of the daemon's"
        )
    if any(_is_within(real, [one]) or _is_same(real, one) for one in _limits.secrets):
        raise InvalidArgumentError(f"{outermost} is the daemon's own, and no job may reach it")
    if os.path.exists(real) and not os.path.isfile(real):
        raise InvalidArgumentError(f"{outermost}: not a regular file")


def _all_but(secrets: list[str], path: str, rights: int) -> Iterator[tuple[str, int]]:
    """Landlock can only grant, so a folder that holds a secret is granted entry by entry."""
    if _is_within(path, secrets) or any(_is_same(path, one) for one in secrets):
        return
    if not any(_is_within(one, [path]) for one in secrets):
        yield path, rights
        return
    yield path, landlock.LIST
    for entry in os.scandir(path):
        if not entry.is_symlink():
            yield from _all_but(secrets, entry.path, rights)


def _libraries() -> list[str]:
    found = [*_PROGRAMS.split(), sys.prefix, sys.base_prefix, *sys.path]
    found += os.getenv("LD_LIBRARY_PATH", "").split(":")
    # A build system may lay the package out as links to its files.
    package = Path(__file__).parents[1]
    found += [str(package), *(str(path) for path in package.rglob("*") if path.is_symlink())]
    for listing in glob.glob("/etc/ld.so.conf.d/*.conf"):
        found += Path(listing).read_text().splitlines()
    return [os.path.realpath(one) for one in found if one.startswith("/") and one != "/"]


def _forget_credentials(request: Request, on_hub: bool) -> None:
    """Only the token for a dataset on the Hub stays, and in no file that can be named."""
    token = os.getenv("HF_TOKEN") or os.getenv("HUGGING_FACE_HUB_TOKEN") or ""
    with contextlib.suppress(OSError):
        token = token or Path(request.hub_token_file).read_text().strip()
    for name in [*os.environ]:
        if re.match(r"AWS_|HF_(TOKEN|\w*CACHE$)|HUGGING_?FACE_", name):
            del os.environ[name]
    for name in ("HOME", "HF_HOME", "XDG_CACHE_HOME"):
        os.environ[name] = os.path.join(request.work, "home")
    # PyTorch names a cache after the user, and /etc/passwd is out of reach.
    os.environ.setdefault("LOGNAME", "quantd")
    os.environ |= {"HF_TOKEN": token} if on_hub else {"HF_HUB_OFFLINE": "1"}
    # /proc/self/environ shows the variables that the process began with. Setting one moves it.
    os.environ |= dict(os.environ)
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    ctypes.memset(start, 0, end - start)


def _watch(limits: _Limits, libraries: list[str]) -> None:
    of_others = tuple(os.path.join(one, "") for one in [*limits.places, *limits.caches])
    # A library may lie within a data root, and a data root within a library's folder.
    folders = (os.path.join(one, "") for one in [*libraries, *filter(os.path.isabs, sys.path)])
    ours = tuple(one for one in folders if not any(other.startswith(one) for other in of_others))

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            name = getattr(arguments[0], "co_filename", "")
            if name.startswith(of_others) and not name.startswith(ours):
                raise InvalidArgumentError(f"{name}: a model's code never runs in a remote job")
        elif event in ("socket.getaddrinfo", "socket.connect"):
            callers = (
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)
            )
            if not (limits.on_hub and any(one.startswith("huggingface_hub.") for one in callers)):
                raise InvalidArgumentError("a remote job fetches nothing that its files name")

    sys.addaudithook(hook)


@contextlib.contextmanager
def confining(request: Request) -> Iterator[None]:
    """The body imports libraries, which read the variables and may link to files anywhere.

    It must open no file of the user's, and start no thread that will.
    """
    global _limits
    if request.reach is None:
        yield
        return
    roots = [one.removesuffix(":ro") for one in request.reach["places"] if one.startswith("/")]
    secrets = [os.path.realpath(one) for one in request.reach["secrets"] if os.path.exists(one)]
    cache = [os.path.realpath(one) for one in [request.reach["hub_cache"]] if one]
    on_hub = bool(cache and request.text) and not request.text.startswith("/")
    _limits = _Limits(roots, secrets, [*cache, request.work], on_hub)
    _forget_credentials(request, on_hub)
    yield
    libraries = _libraries()
    read = [*roots, *cache, *(os.environ[name] for name in _CERTIFICATES if os.getenv(name))]
    grants = [grant for path in read for grant in _all_but(secrets, path, landlock.READ)]
    grants += [grant for path in libraries for grant in _all_but(secrets, path, landlock.RUN)]
    grants += [(path, landlock.READ) for path in _SETTINGS.split()]
    devices = (path for pattern in _DEVICES.split() for path in glob.glob(pattern))
    grants += [(path, landlock.READ_AND_WRITE) for path in devices]
    grants.append((os.path.dirname(request.work), landlock.ALL_BUT_RUN))
    landlock.restrict(grants, tcp=on_hub)
    _watch(_limits, libraries)
