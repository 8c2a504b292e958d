"""Jobs on two daemons. At random moments one daemon suffers a fault and the client is interrupted.
The job is then run again with a slip, and again as it should be.

    ./bazelw run //tests:chaos -- --jobs 200 [--bucket]
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.bucket import Bucket
from tests.support.models import read_files, weight, write_model
from tests.support.programs import QUANTCTL, on_test_devices, quantctl, wait_for, workers

FILES = 48
FLAGS = ["--format=nvfp4", "--max-file-bytes=500KB"]


def pause(daemon, rng):
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(rng.uniform(0, 1))
    daemon.process.send_signal(signal.SIGCONT)


def to_workers(number, count):
    def fault(daemon, _):
        for pid in list(workers(daemon).values())[:count]:
            os.kill(pid, number)

    return fault


FAULTS = {
    "drained": lambda daemon, _: daemon.process.terminate(),
    "killed": lambda daemon, _: daemon.process.kill(),
    "paused": pause,
    # Until the output is published. It then wakes to calls that were given up long ago.
    "frozen": lambda daemon, _: daemon.process.send_signal(signal.SIGSTOP),
    "device spoiled": to_workers(signal.SIGUSR1, 1),
    "device hung": to_workers(signal.SIGSTOP, 1),
    "worker killed": to_workers(signal.SIGKILL, 1),
    "every device spoiled": to_workers(signal.SIGUSR1, 2),
}
SLIPS = {
    "stale token": ["--token-file=stale"],
    "missing token file": ["--token-file=missing"],
    "wrong flag": ["--token-file=token", "--devices=cpu"],
    "wrong address": ["--token-file=token", "--server=no-port"],
}


def prepare(folder, bucket=None):
    """Writes the source, and its undisturbed output."""
    tensors = {
        f"l.{layer}.{name}_proj.weight": weight(768 + 16 * (layer % 3), 1536, amax + layer)
        for layer in range(FILES // 4)
        for name, amax in (("k", 1), ("o", 2), ("q", 3), ("v", 0.5))
    }
    quantctl("quantize", write_model(folder / "source", tensors), folder / "expected", *FLAGS)
    if bucket:
        bucket.upload(folder / "source", "chaos/source")


class Job:
    """From a folder to a folder."""

    def __init__(self, folder, daemons, ends=None, environment=None):
        self.folder, self.options = folder, {"cwd": folder, "env": environment}
        servers = [f"--server={daemon.tcp}" for daemon in daemons]
        ends = ends or (folder.parent / "source", "out")
        self.arguments = ["quantize", *ends, *FLAGS, "--json", *servers]

    def finished(self):
        with contextlib.suppress(FileNotFoundError):
            return {path.name for path in self.folder.glob(".quantd-*/receipts/*.json")}
        return set()

    def is_published(self):
        return (self.folder / "out").exists()

    def take_output(self):
        assert not list(self.folder.glob(".quantd-*")), "the workspace is left"
        return read_files(self.folder / "out")

    def run(self, events, rng):
        """`events` are counts of finished files, each with what is then done to the process."""
        command = [QUANTCTL, *self.arguments, "--token-file=token"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **self.options
        ) as process:
            try:
                for count, event in sorted(events, key=lambda pair: pair[0]):
                    deadline = time.monotonic() + 200
                    while process.poll() is None and len(self.finished()) < count:
                        assert time.monotonic() < deadline, "the job hangs"
                        time.sleep(0.01)
                    time.sleep(rng.uniform(0, 0.01))
                    if process.poll() is None:
                        event(process)
                output, errors = process.communicate(timeout=200)
            finally:
                process.kill()
        return process.returncode, output, errors


class BucketJob(Job):
    """From a bucket to a bucket."""

    def __init__(self, folder, daemons, bucket):
        self._bucket, self._prefix = bucket, f"chaos/{folder.name}"
        ends = bucket.address("chaos/source"), bucket.address(self._prefix)
        super().__init__(folder, daemons, ends, bucket.environment())

    def finished(self):
        names = self._bucket.peek(f"{self._prefix}/.quantd")
        return {name for name in names if name.startswith("model-")}

    def is_published(self):
        return "config.json" in self._bucket.peek(self._prefix)

    def take_output(self):
        files = self._bucket.files(self._prefix)
        self._bucket.rclone("delete", self._bucket.remote(self._prefix))
        return files


def disturb(job, victim, seed, rng):
    """Takes the job to its end, and returns what befell it on the way."""
    befell = []
    fault, slip = list(FAULTS)[seed % len(FAULTS)], rng.choice(list(SLIPS))
    ending = rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL])

    def strike(_):
        FAULTS[fault](victim, rng)
        befell.append(fault)

    interruption = (rng.randint(1, FILES // 3), lambda process: process.send_signal(ending))
    early = rng.random() < 0.5
    events = [(rng.randint(0, interruption[0]), strike)] * early + [interruption]
    code, _, errors = job.run(events, rng)
    if job.is_published():
        assert code in (0, -ending), errors
        return befell
    assert code == -ending or "interrupted" in errors, errors
    # A request that a killed client had sent may still be on its way.
    time.sleep(0.2)
    kept = job.finished()
    assert len(kept) >= interruption[0], "the interruption lost finished files"
    quantctl(*job.arguments, *SLIPS[slip], code=2, **job.options)
    assert job.finished() == kept, f"a {slip} lost finished files"
    moment = rng.randint(len(kept), (len(kept) + FILES) // 2)
    code, output, errors = job.run([] if early else [(moment, strike)], rng)
    assert code == 0, errors
    assert json.loads(output)["resumed_files"] == len(kept), "finished files were written again"
    return [*befell, ending.name, slip]


def has_let_go(daemon):
    """Whether it holds no request. One frozen in a kernel may take it for hung, and exit."""
    try:
        return daemon.metric("quantd_memory_used_bytes") == 0
    except OSError:
        return daemon.process.poll() is not None


def trial(prepared, seed, devices="a=1,b=1", bucket=None):
    """Raises if the output differs or a finished file is lost. The seed chooses all but timing."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory(dir=prepared) as name:
        folder = Path(name)
        (folder / "token").write_text("current\n")
        (folder / "stale").write_text("former\n")
        flags = [f"--token-file={folder}/token", "--no-request-log"]
        flags += [f"--data-root={prepared}"] * (rng.random() < 0.5)
        with (
            on_test_devices(devices, *flags, "--max-kernel-seconds=3") as victim,
            on_test_devices("c=1", *flags) as other,
        ):
            daemons = rng.sample([victim, other], 2)
            job = BucketJob(folder, daemons, bucket) if bucket else Job(folder, daemons)
            try:
                befell = disturb(job, victim, seed, rng)
            finally:
                victim.process.send_signal(signal.SIGCONT)
            if "frozen" in befell:
                wait_for(lambda: has_let_go(victim))
        # No daemon is left that could write to it.
        assert job.take_output() == read_files(prepared / "expected"), "the output differs"
    return befell


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--gpu", action="store_true", help="the faulty daemon has a real GPU")
    parser.add_argument("--bucket", action="store_true", help="from and to an S3 server")
    flags = parser.parse_args()
    seeds = range(flags.first_seed, flags.first_seed + flags.jobs)
    devices = "gpu,b=1" if flags.gpu else "a=1,b=1"
    counts, failed = Counter(), 0
    with contextlib.ExitStack() as stack:
        prepared = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        bucket = stack.enter_context(Bucket(prepared, "../s3_server")) if flags.bucket else None
        pool = stack.enter_context(ThreadPoolExecutor(flags.at_once))
        prepare(prepared, bucket)
        trials = {seed: pool.submit(trial, prepared, seed, devices, bucket) for seed in seeds}
        for seed, outcome in trials.items():
            if error := outcome.exception():
                print(f"seed {seed}: {error!r}", flush=True)
                failed += 1
            else:
                counts.update(outcome.result())
    print(", ".join(f"{what}: {count}" for what, count in sorted(counts.items())))
    print(f"{flags.jobs - failed} passed, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
