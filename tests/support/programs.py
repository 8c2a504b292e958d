"""Runs quantd and quantctl, from Bazel's runfiles, an unpacked package or $QUANTD_PROGRAMS."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(os.path.abspath(__file__)).parents[2]


def program(path):
    packaged = ROOT / "bin" / Path(path).name
    return str(packaged if packaged.exists() else Path(os.getenv("QUANTD_PROGRAMS", ROOT), path))


_NOT_ERRORS = ("[", "Job ", "Waiting for", "quantctl: warning:")
QUANTD = program("server/quantd")
QUANTCTL = program("client/quantctl")


def quantctl(*arguments, code=0, timeout=600, **options):
    command = [QUANTCTL, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert code in (None, result.returncode), result.stderr
    return result


def quantctl_json(*arguments, **options):
    return json.loads(quantctl(*arguments, "--json", **options).stdout)


def refusal(*arguments, code=2):
    """The one line that quantctl fails with."""
    result = quantctl(*arguments, code=code)
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith(_NOT_ERRORS)]
    assert result.stdout == ""
    return line


def memory(pid, field):
    """A process's resident bytes, now (VmRSS) or at most (VmHWM). Zero once it has ended."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def peak_memory_of(command):
    """Runs a command to its end. This polls, since ru_maxrss starts at the parent's size."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, memory(process.pid, "VmHWM"))
            time.sleep(0.005)
        assert process.returncode == 0, process.stderr.read()
    assert peak > 0, "it ended before its memory was read"
    return peak


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value


class Daemon:
    """A daemon on a loopback port and a Unix socket."""

    def __init__(self, *flags, path=QUANTD, log=None, env=None, metrics="127.0.0.1:0"):
        # A socket's path must be short, and a test's own folder is not.
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        listen = ["--listen", "127.0.0.1:0", "--listen", f"unix:{self._folder.name}/quantd.sock"]
        command = [path, *listen, "--metrics-listen", metrics, "--quiet", *map(str, flags)]
        with open(log, "w") if log else contextlib.nullcontext() as errors:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True, env=env
            )
        self.ready = self.process.stdout.readline()
        found = re.match(r"ready listen=([^,]+),([^, ]+)\S* metrics=(\S+)", self.ready)
        assert found, "the daemon did not start"
        self.tcp, self.unix, self.metrics_address = found.groups()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=60)
        self._folder.cleanup()
        # Tests kill it, and make it lose its last device, but nothing may crash it.
        assert self.process.returncode in (0, 1, -signal.SIGKILL)

    def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=10) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        series = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.scrape(), re.MULTILINE)
        # A counter appears with its first count, but a gauge that is missing is not at zero.
        assert series or name.endswith("_total"), f"there is no {name}"
        return sum(float(value) for has, value in series if all(one in has for one in wanted))


def on_test_devices(devices, *flags, **options):
    """A daemon on the devices that tests/programs/test_daemon.cc describes."""
    path = program("tests/programs/test_daemon")
    return Daemon("--devices", devices, *flags, path=path, **options)


def workers(daemon):
    """The process ids of a daemon's workers, by the ids of their devices."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{daemon.process.pid}\n" in (folder / "status").read_text():
                named = re.findall(r"--worker=([^\0]+)", (folder / "cmdline").read_text())
                found |= dict.fromkeys(named, int(folder.name))
    return found
