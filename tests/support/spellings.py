"""Every command, with inputs and outputs that are chosen and spelled at random.

No input may change, nor anything but the output. A command that exits with 0 must have its own
whole output at the place that was meant, and any other must exit with 2 and change nothing.

    ./bazelw run //tests:spellings -- --commands 2000 [--bucket]
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.bucket import Bucket
from tests.support.models import read_files, weight, write_model
from tests.support.programs import QUANTCTL, Daemon, quantctl
from tests.support.worker import request_of

# In the place of the Python that runs a model, which takes seconds to start.
WORKER = f"""#!{sys.executable} -IS
import json, os, shutil, sys
request = json.load(open(sys.argv[-1]))
if "statistics" in request:
    shutil.copyfile(os.path.join(os.path.dirname(sys.argv[0]), "made"), request["statistics"])
print(json.dumps({{"result": {{"inputs": 0, "tokens": 0, "kl_divergence": 0}}}}))
"""
# Names that start alike, lie in one another, or are taken by one kind of thing or another.
OUTPUTS = [
    "new",
    "a/m2",
    "a/m/new",
    "a/m/new.safetensors",
    "a/new/new",
    "a/m",
    "a",
    "a/q",
    "a/m-old",
]
OUTPUTS += ["a/m/2_Dense", "a/m/model.safetensors", "a/m/config.json", "a/m/tokenizer.json"]
OUTPUTS += ["a/m/model.safetensors/new", "a/m/model.safetensors.index.json", "a/m/optimizer.pt"]
OUTPUTS += ["a/q/model.safetensors", "a/s.safetensors", "a/cast.safetensors", "text.txt"]
COMMANDS = [
    "quantize {a/m} OUTPUT --format=mxfp4",
    "quantize {a/m} OUTPUT --format=mxfp4 --shard=0/1",
    "quantize {a/m} OUTPUT --format=mxfp4 --statistics {a/s.safetensors}",
    "quantize {a/m/model.safetensors} OUTPUT --format=mxfp4",
    "dequantize {a/q} OUTPUT",
    "dequantize {a/cast.safetensors} OUTPUT",
    "cast {a/m} OUTPUT --format=mxfp4",
    "cast {a/m/model.safetensors} OUTPUT --format=mxfp4",
    "calibrate {a/m} OUTPUT --text [text.txt]",
    "verify {a/q} --against {a/m}",
    "evaluate {a/q} --against {a/m} --text [text.txt]",
]


def write_world(folder):
    """Sources, and other checkpoints near them."""
    model = write_model(
        folder / "a/m", {"a.weight": weight(64, 64), "norm.weight": weight(1, 64)[0]}
    )
    write_model(model / "2_Dense", {"linear.weight": weight(8, 8)}, config={"in_features": 8})
    for path in (model / "tokenizer.json", model / "optimizer.pt", folder / "text.txt"):
        path.write_text(path.name)
    quantctl("quantize", model, folder / "a/q", "--format=mxfp8")
    quantctl("quantize", model, folder / "a/m-old", "--format=fp8-row")
    quantctl("cast", model, folder / "a/cast.safetensors", "--format=mxfp8")


def write_worker(folder, world):
    """The statistics that it makes are empty, and have the identity that quantctl asks for."""
    worker = folder / "worker"
    about = request_of("calibrate", world / "a/m", folder / "none")["about"]
    for path, amax in ((folder / "made", 1), (world / "a/s.safetensors", 2)):
        save_file({"a/amax": torch.ones(1) * amax}, path, {"quantd.statistics": json.dumps(about)})
    worker.write_text(WORKER)
    worker.chmod(0o755)
    return str(worker)


def blur(parts, rng):
    """The same place, with doubled slashes and dots."""
    noise = ["", "", "", "", "/", "./", "//"]
    return "".join(
        rng.choice(noise)
        + (f"{part}/../" * (rng.random() < 0.1 and i < len(parts) - 1))
        + part
        + "/" * (i < len(parts) - 1)
        for i, part in enumerate(parts)
    )


class OnDisk:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "root"
        self.environment = dict(os.environ)

    def reset(self, world):
        shutil.rmtree(self.root, ignore_errors=True)
        shutil.copytree(world, self.root)

    def read(self):
        # Parts leave a mark beside their output.
        files = read_files(self.root)
        return {name: data for name, data in files.items() if not name.endswith(".done")}

    def spell(self, name, rng, is_output=False, local=False):
        parts = name.split("/")
        start, cut = self.root, 0
        if rng.random() < 0.4:
            # A link to the place or to a folder above it, which need not be there yet.
            cut = rng.randint(1, len(parts))
            start = self.folder / f"link{rng.getrandbits(64)}"
            start.symlink_to(os.path.relpath(self.root.joinpath(*parts[:cut]), self.folder))
        start = rng.choice(
            [str(start), f"./{start.name}", f"absent/../{start.name}"][: 2 + is_output]
        )
        text = f"{start}/{blur(parts[cut:], rng)}" if parts[cut:] else start
        return text + rng.choice(["", "/", "/.", "//"]) * (is_output or (self.root / name).is_dir())


class InBucket:
    def __init__(self, bucket, folder):
        self.folder, self._bucket, self._worlds = folder, bucket, 0
        self.environment = bucket.environment()

    def reset(self, world):
        self._worlds += 1
        self._root = f"{self.folder.name}-{self._worlds}"
        self._bucket.upload(world, self._root)

    def read(self):
        return self._bucket.files(self._root)

    def spell(self, name, rng, is_output=False, local=False):
        if local:
            return str(self.folder / "world" / name)
        ending = rng.choice(["", "/", "/.", "//", "/x/.."])
        return self._bucket.address(blur([self._root, *name.split("/")], rng) + ending)


def within(name, folder):
    return name == folder or name.startswith(folder + "/")


class Trials:
    def __init__(self, place, daemon):
        self._place, self._world = place, place.folder / "world"
        write_world(self._world)
        self._worker = write_worker(place.folder, self._world)
        self._flags = ["--server", daemon.unix]
        self._before = read_files(self._world)
        self._expected = {command: self._undisturbed(command) for command in COMMANDS}
        place.reset(self._world)

    def _run(self, arguments, environment):
        command = [QUANTCTL, *arguments, *self._flags]
        environment = environment | {"QUANTD_PYTHON": self._worker}
        options = {"cwd": self._place.folder, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, env=environment, **options)

    def _undisturbed(self, command):
        """The output's files, by what follows its own name in theirs."""
        with tempfile.TemporaryDirectory(dir=self._place.folder) as folder:
            words = [
                str(self._world / word[1:-1]) if word[0] in "{[" else word
                for word in command.replace("OUTPUT", f"{folder}/out").split()
            ]
            result = self._run(words, os.environ)
            assert result.returncode == 0, result.stderr
            files = read_files(Path(folder))
        return {name[3:]: data for name, data in files.items() if name.startswith("out")}

    def run(self, seed):
        """Returns the command's name, and whether it was done."""
        rng, place = random.Random(seed), self._place
        command = COMMANDS[seed % len(COMMANDS)]
        output = rng.choice(OUTPUTS + OUTPUTS[:5]) if "OUTPUT" in command else None
        inputs, words = [], []
        for word in command.split():
            if word[0] in "{[":
                inputs += [word[1:-1]] * (word[0] == "{" or isinstance(place, OnDisk))
                word = place.spell(word[1:-1], rng, local=word[0] == "[")
            words.append(place.spell(output, rng, is_output=True) if word == "OUTPUT" else word)
        overwrite = output is not None and rng.random() < 0.7
        report = None
        if words[0] == "quantize" and isinstance(place, OnDisk) and rng.random() < 0.3:
            report = rng.choice([*OUTPUTS, *["report.json"] * 10])
            words += ["--report", place.spell(report, rng)]
        result = self._run(words + ["--overwrite"] * overwrite, place.environment)
        after, story = place.read(), f"seed {seed}: {words}, {overwrite=}: {result.stderr}"

        assert result.returncode in ((0, 2) if output else (0,)), story
        wanted = dict(self._before)
        if result.returncode == 0 and output:
            replaced = [name for name in wanted if within(name, output)]
            assert overwrite or not replaced, story
            wanted = {name: data for name, data in wanted.items() if name not in replaced}
            wanted |= {output + name: data for name, data in self._expected[command].items()}
            if report:
                assert json.loads(after[report])["published"], story
                wanted[report] = after[report]
        assert after == wanted, story
        for name, data in self._before.items():
            assert after.get(name) == data or not any(within(name, one) for one in inputs), story
        # Nothing stands in the way of these, however they are spelled.
        if output in OUTPUTS[:5] and report in (None, "report.json"):
            assert result.returncode == 0, story
        if after != self._before:
            place.reset(self._world)
        return words[0], result.returncode == 0


def check(place, daemon, seeds):
    trials = Trials(place, daemon)
    counts = Counter(map(trials.run, seeds))
    # Every command was done, and each of the four that write was refused too.
    assert len(counts) == 10, counts
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--commands", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true")
    flags = parser.parse_args()
    seeds = range(flags.first_seed, flags.first_seed + flags.commands)
    with tempfile.TemporaryDirectory() as name, Daemon("--devices=cpu") as daemon:
        folder = Path(name).resolve()
        if flags.bucket:
            with Bucket(folder, "../s3_server") as bucket:
                counts = check(InBucket(bucket, folder), daemon, seeds)
        else:
            counts = check(OnDisk(folder), daemon, seeds)
    for (command, done), count in sorted(counts.items()):
        print(f"{command}: {count} {'done' if done else 'refused'}")


if __name__ == "__main__":
    main()
