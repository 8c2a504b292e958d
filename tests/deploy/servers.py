"""Finds the outside programs, and runs servers on loopback for the length of a test."""

import ipaddress
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.support.programs import ROOT

DEPLOY = ROOT / "deploy"
_ports = set()


def tool(name):
    return shutil.which(name) or pytest.skip(f"there is no {name}; tests/deploy/run fetches it")


def debian(path=""):
    """A path in the unpacked Debian packages."""
    root = os.getenv("QUANTD_DEBIAN") or pytest.skip("needs tests/deploy/run on Debian 12")
    return Path(root, path)


def debian_environment():
    libraries = debian("usr/lib/x86_64-linux-gnu")
    return os.environ | {
        "LD_LIBRARY_PATH": f"{libraries}:{libraries}/slurm-wlm",
        "PATH": f"{debian('usr/bin')}:{debian('usr/sbin')}:{os.environ['PATH']}",
    }


def need_namespaces():
    if subprocess.run(
        [tool("unshare"), "--mount", "--uts", "true"], capture_output=True
    ).returncode:
        pytest.skip("needs the right to make namespaces")


def run(*command, code=0, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return value


def free_port():
    """Below the range that the kernel hands out, so that no connection takes it meanwhile."""
    for port in sorted(set(range(20000, 21000)) - _ports):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        _ports.add(port)
        return port
    raise AssertionError("no free port")


class Servers:
    """Processes that log to a folder, and stop in the reverse of the order that they started in."""

    def __init__(self, folder, env=None):
        self._folder, self._env, self._running = folder, env, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, _ in reversed(self._running):
            process.terminate()
            try:
                process.wait(timeout=5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def start(self, *command):
        log = self._folder / f"{len(self._running)}-{Path(command[0]).name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env=self._env,
            )
        self._running.append((process, log))
        return process

    def until(self, condition):
        """Waits for it, but not for a server that has ended."""

        def checked():
            for process, log in self._running:
                assert process.poll() is None, log.read_text()[-3000:]
            return condition()

        return eventually(checked)

    def ports(self):
        """Those that the servers and their children listen on. All must be on loopback."""
        found = set()
        for process, _ in self._running:
            parent = psutil.Process(process.pid)
            for one in [parent, *parent.children(recursive=True)]:
                try:
                    sockets = one.net_connections("inet")
                except psutil.NoSuchProcess:
                    continue
                found |= {each.laddr for each in sockets if each.status in ("LISTEN", "NONE")}
        for host, port in found:
            address = ipaddress.ip_address(host.removeprefix("::ffff:"))
            assert address.is_loopback, f"a server listens on {host}:{port}"
        return {port for _, port in found}
