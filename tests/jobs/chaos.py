"""Remote jobs, while daemons, jobs' processes and clients are killed, disks fill and links drop.

    ./bazelw run //tests/jobs:chaos -- --jobs 200 [--seed 0] [--bucket]

Each job must end with the right bytes, or with a failure that one of the faults explains. None may
run twice at once, or leave a process or a file. The disks are small file systems in a namespace.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from tests.support import tiny
from tests.support.bucket import Bucket
from tests.support.jobs import Host
from tests.support.models import read_files, weight, write_model
from tests.support.programs import quantctl, wait_for

NAMESPACE = ["unshare", "--user", "--map-root-user", "--mount"]
AT_ONCE = 4
NVFP4 = ["--format=nvfp4", "--max-file-bytes=500KB"]
CALIBRATED = ["--format=nvfp4", "--calibrate", "--tokens=256"]
# Each kind's words, and how often it is drawn.
KINDS = {
    "quantize": (["quantize", "{top}/in/model", "{out}", *NVFP4], 10),
    "overwrite": (["quantize", "{top}/in/model", "{out}", *NVFP4, "--overwrite"], 5),
    "report": (["quantize", "{top}/in/model", "{out}", *NVFP4, "--report={report}"], 3),
    "dequantize": (["dequantize", "{top}/in/old", "{out}", "--max-file-bytes=2MB"], 5),
    "cast": (["cast", "{top}/in/model/model.safetensors", "{out}/f", "--format=mxfp8"], 3),
    "verify": (["verify", "{top}/in/old", "--against={top}/in/model"], 3),
    "calibrated": (["quantize", "{top}/in/llama", "{out}", *CALIBRATED], 1),
}
# What a failure may say, after each fault.
FULL = r"No space left|more bytes, and \d+ are free"
EXPLAINED = {"output disk full": FULL, "state disk full": FULL, "ctrl-c": "was cancelled"}
EXPLAINED |= {"process killed": "cut off 5 times", "process stopped": "cut off 5 times"}


class Round:
    """A few jobs at once, and the faults that meet them."""

    def __init__(self, site, seed, count):
        self.site, self.host, self.rng = site, site.host, random.Random(seed)
        weights = [weight for _, weight in KINDS.values()]
        kinds = self.rng.choices(list(KINDS), weights, k=count)
        self.kinds = {f"{seed}-{index}": kind for index, kind in enumerate(kinds)}
        self.clients, self.faults = {}, []

    def attach(self, name):
        words = self.site.words(self.kinds[name], self.site.destination(name), name)
        self.clients[name] = self.host.attach(*words, "--json", f"--request-id={name}")

    def pause(self, most):
        time.sleep(self.rng.uniform(0, most))

    def signal_a_process(self, number):
        with contextlib.suppress(IndexError, ProcessLookupError):
            pids = [pid for some in self.host.processes().values() for pid in some]
            os.kill(self.rng.choice(sorted(pids)), number)

    def signal_a_client(self, number):
        name = self.rng.choice(list(self.clients))
        self.clients[name].send_signal(number)
        self.clients[name].communicate(timeout=120)
        # Its user runs the command again.
        self.attach(name)

    def fill(self, disk):
        with contextlib.suppress(OSError), open(disk / "ballast", "wb", buffering=0) as ballast:
            os.posix_fallocate(ballast.fileno(), 0, max(shutil.disk_usage(disk).free - 65536, 1))
            while ballast.write(bytes(4096)):
                pass
        self.pause(0.3)
        (disk / "ballast").unlink(missing_ok=True)
        # An end that a daemon has told and not stored is lost with it, and the job then resumes.
        wait_for(lambda: self.host.daemon.metric("quantd_job_unstored") == 0)

    def drop_link(self):
        self.host.link.lose = "all"
        self.pause(0.5)
        self.host.link.lose = None

    def is_over(self):
        return all(client.poll() is not None for client in self.clients.values())

    def strike(self):
        faults = {
            "daemon killed": lambda: self.host.restart(kill=True),
            "daemon stopped": self.host.restart,
            "process killed": lambda: self.signal_a_process(signal.SIGKILL),
            "process stopped": lambda: self.signal_a_process(signal.SIGTERM),
            "client killed": lambda: self.signal_a_client(signal.SIGKILL),
            "ctrl-c": lambda: self.signal_a_client(signal.SIGINT),
            "output disk full": lambda: self.fill(self.host.root),
            "state disk full": lambda: self.fill(self.host.state),
            "link dropped": self.drop_link,
        }
        wait_for(lambda: self.host.processes() or self.is_over())
        # On a fast host the jobs may end within a pause, so one fault has none before it.
        if not self.faults and not self.is_over():
            self.faults.append(self.rng.choice(["daemon killed", "process killed"]))
            faults[self.faults[-1]]()
        self.pause(0.12)
        if not self.is_over():
            self.faults.append(self.rng.choices(list(faults), [3, 1, 4, 1, 1, 2, 2, 2, 1])[0])
            faults[self.faults[-1]]()

    def judge(self, name):
        client, kind = self.clients[name], self.kinds[name]
        said, complaints = client.communicate(timeout=300)
        while client.returncode != 0 and not re.search("^Job ", complaints, re.MULTILINE):
            # It never had its job's id.
            assert re.search("cannot reach a daemon|cannot store the job", complaints), complaints
            self.attach(name)
            client = self.clients[name]
            said, complaints = client.communicate(timeout=300)
        (listed,) = [job for job in self.host.list() if job["request_id"] == name]
        job = self.host.show(listed["id"])
        assert (job["state"] == "done") == (client.returncode == 0), complaints
        found = self.site.take_output(name)
        if job["state"] == "done":
            assert found == self.site.expected[kind], name
            assert json.loads(said) == job["report"] and not job["report"].get("faults")
            assert kind != "report" or (self.host.root / f"{name}.json").read_text() == said
        else:
            causes = [EXPLAINED[fault] for fault in self.faults if fault in EXPLAINED]
            assert any(re.search(cause, job["error"]) for cause in causes), (job, self.faults)
            # Only the report's file is written after the output.
            before = self.site.old if kind == "overwrite" else {}
            assert found == (self.site.expected[kind] if "report" in job else before), name
        return Counter([job["state"], *["resumed"] * (job["tries"] > 1)])

    def play(self):
        for name, kind in self.kinds.items():
            if kind == "overwrite":
                self.site.put_old(name)
        for name in self.kinds:
            self.attach(name)
        for _ in range(self.rng.randint(3, 10)):
            self.strike()
        tally = sum(map(self.judge, self.kinds), Counter(self.faults))
        wait_for(lambda: self.host.daemon.metric("quantd_job_unstored") == 0)
        assert self.host.leftovers() == [], self.faults
        assert not self.site.bucket or self.site.bucket.uploads() == [], self.faults
        return tally


class Site:
    """The inputs, what local jobs make of them, and where the outputs go."""

    def __init__(self, top, bucket):
        self.top, self.bucket = top, bucket
        for name, size in (("root", "400m"), ("state", "400m")):
            (top / name).mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", top / name]
            subprocess.run(mount, check=True)
        layers = {f"layers.{i}.up.weight": weight(256 + 16 * i, 512, i + 1) for i in range(48)}
        write_model(top / "in/model", layers)
        (top / "in/model/tokenizer.json").write_text("{}")
        tiny.save_model(top / "in/llama")
        quantctl("quantize", top / "in/model", top / "in/old", "--format=mxfp8")
        self.old = read_files(top / "in/old")
        self.expected = {}
        environment = bucket.environment() if bucket else dict(os.environ)
        environment["QUANTD_PYTHON"] = sys.executable
        for kind in KINDS:
            (top / kind).mkdir()
            quantctl(*self.words(kind, top / kind, kind), "--devices=cpu", env=environment)
            self.expected[kind] = read_files(top / kind)
        flags = [f"--data-root={top}/in:ro", "--max-jobs=3"]
        flags += [f"--allow-bucket={bucket.address('out')}"] if bucket else []
        self.host = Host(top, *flags, env=environment)

    def words(self, kind, out, name):
        report = self.top / "root" / f"{name}.json"
        return [word.format(top=self.top, out=out, report=report) for word in KINDS[kind][0]]

    def destination(self, name):
        return self.bucket.address(f"out/{name}") if self.bucket else self.host.root / name

    def put_old(self, name):
        if self.bucket:
            self.bucket.upload(self.top / "in/old", f"out/{name}")
        else:
            shutil.copytree(self.top / "in/old", self.destination(name))

    def take_output(self, name):
        if self.bucket:
            return self.bucket.files(f"out/{name}")
        self.destination(name).mkdir(exist_ok=True)
        files = read_files(self.destination(name))
        shutil.rmtree(self.destination(name))
        return files


@contextlib.contextmanager
def watching_for_twins(host):
    twins, done = [], threading.Event()

    def watch():
        while not done.wait(0.01):
            # A listing takes time, so both must be there in a second one too.
            for job, pids in host.leaders().items():
                if len(pids) > 1 and host.leaders().get(job) == pids:
                    twins.append(job)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    yield
    done.set()
    thread.join()
    assert twins == []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true", help="the outputs go to a bucket")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder is None:
        with tempfile.TemporaryDirectory() as folder:
            command = [*NAMESPACE, sys.executable, *sys.argv, f"--folder={folder}"]
            sys.exit(subprocess.run(command, check=False).returncode)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    top, tally = arguments.folder.resolve(), Counter()
    with Bucket(top, "../s3_server") if arguments.bucket else contextlib.nullcontext() as bucket:
        site = Site(top, bucket)
        with site.host, watching_for_twins(site.host):
            for first in range(0, arguments.jobs, AT_ONCE):
                count = min(AT_ONCE, arguments.jobs - first)
                tally += Round(site, arguments.seed + first, count).play()
            assert len(site.host.list()) == arguments.jobs
    print(json.dumps(dict(sorted(tally.items()))))


if __name__ == "__main__":
    main()
