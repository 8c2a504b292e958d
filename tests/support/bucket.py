"""SeaweedFS's S3 server on loopback, and rclone to look into it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.models import read_files
from tests.support.programs import wait_for

_KEY, _SECRET, _NAME = "tester", "not-a-real-secret", "models"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


class Bucket:
    """`programs` is the folder of weed and rclone."""

    def __init__(self, folder, programs):
        self._folder, self._programs = Path(folder), Path(programs).absolute()
        services = [f"-{one}.port" for one in ("master", "volume", "filer", "s3")]
        flags = [*services, *(f"{service}.grpc" for service in services)]
        self._ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
        self.port = self._ports["-s3.port"]
        self.settings = {
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def environment(self, **changes):
        """With no setting that could lead anywhere else."""
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
        }
        return kept | {"HOME": str(self._folder)} | self.settings | changes

    def __enter__(self):
        keys = [{"accessKey": _KEY, "secretKey": _SECRET}]
        identity = {
            "name": _KEY,
            "credentials": keys,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (self._folder / "volumes").mkdir()
        # A socket's path must be short.
        self._sockets = tempfile.TemporaryDirectory(dir="/tmp")
        command = [self._programs / "weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += [f"{flag}={port}" for flag, port in self._ports.items()]
        command += ["-s3.port.iceberg=0", "-s3.config=s3.json", "-dir=volumes", "-volume.max=64"]
        command += ["-master.telemetry=false", "-master.raftHashicorp", "-volume.minFreeSpace=0"]
        command += [f"-{one}.localSocket={self._sockets.name}/{one}" for one in ("filer", "s3")]
        with open(self._folder / "weed.log", "w") as log:
            self._server = subprocess.Popen(
                command, cwd=self._folder, env=self.environment(), stdout=log, stderr=log
            )
        try:
            wait_for(self._is_listening)
            self.rclone("mkdir", self.remote(""))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.wait()
        self._sockets.cleanup()

    def _is_listening(self):
        assert self._server.poll() is None, (self._folder / "weed.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def address(self, prefix):
        return f"s3://{_NAME}/{prefix}"

    def remote(self, prefix):
        """Its name for rclone."""
        return f":s3:{_NAME}/{prefix}"

    def rclone(self, *arguments):
        command = [
            self._programs / "rclone",
            "--config=",
            "--s3-provider=SeaweedFS",
            "--s3-env-auth",
        ]
        command += [f"--s3-endpoint={self.settings['AWS_ENDPOINT_URL']}", *map(str, arguments)]
        return subprocess.check_output(command, env=self.environment(), text=True, timeout=600)

    def upload(self, path, prefix):
        self.rclone("copyto", "--ignore-times", "--transfers=16", path, self.remote(prefix))

    def names(self, prefix):
        return set(self.rclone("lsf", "-R", "--files-only", self.remote(prefix)).splitlines())

    def uploads(self):
        """The keys of those that are neither completed nor aborted."""
        found = json.loads(self.rclone("backend", "list-multipart-uploads", self.remote("")))
        return [upload["Key"] for upload in found[_NAME] or ()]

    def peek(self, prefix):
        """The names in one folder, from SeaweedFS's own listing, which takes no process."""
        filer = http.client.HTTPConnection("127.0.0.1", self._ports["-filer.port"], timeout=60)
        with contextlib.closing(filer):
            path = f"/buckets/{_NAME}/{prefix}/?limit=10000"
            filer.request("GET", path, headers={"Accept": "application/json"})
            reply = filer.getresponse()
            entries = json.load(reply)["Entries"] if reply.status != 404 else None
        return {entry["FullPath"].rpartition("/")[2] for entry in entries or ()}

    def files(self, prefix):
        with tempfile.TemporaryDirectory() as copy:
            self.rclone("copy", "--transfers=16", self.remote(prefix), copy)
            return read_files(Path(copy))
