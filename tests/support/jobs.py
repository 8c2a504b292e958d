"""A daemon that runs jobs and can be restarted, and a link to it that can be cut."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import threading
from pathlib import Path

from tests.support.programs import QUANTCTL, Daemon, quantctl, quantctl_json, wait_for


class Link:
    """Relays TCP on loopback to a port that may change, and counts the bytes."""

    def __init__(self):
        self.port, self.carried = None, 0
        # With "replies", the daemon gets the next request about a job, and its reply is lost.
        self.lose = None
        # Once it has carried this many bytes, it loses "all".
        self.lose_after = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self._closed = True
        self._thread.join()
        self._listener.close()

    def _serve(self):
        peers, clients, doomed = {}, set(), set()

        def cut(one):
            for end in (one, peers[one]):
                del peers[end]
                end.close()

        while not self._closed:
            for ready in select.select([self._listener, *peers], [], [], 0.01)[0]:
                if ready is self._listener:
                    client = ready.accept()[0]
                    try:
                        server = socket.create_connection(("127.0.0.1", self.port or 0))
                    except OSError:
                        client.close()
                        continue
                    for end in (client, server):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    peers |= {client: server, server: client}
                    clients.add(client)
                elif ready in peers:
                    try:
                        data = ready.recv(1 << 16)
                        if not data or (ready in doomed and b"quantctl" in data):
                            raise ConnectionError
                        if self.lose == "replies" and b"JobService" in data:
                            doomed.add(peers[ready])
                            self.lose = None
                        peers[ready].sendall(data)
                        self.carried += len(data)
                        if self.lose_after is not None and self.carried > self.lose_after:
                            self.lose, self.lose_after = "all", None
                    except OSError:
                        cut(ready)
            while peers and (self.lose == "all" or self._closed):
                cut(next(iter(peers)))


class Host:
    """Its clients know it by `server`, over a Link. `root` is a data root."""

    def __init__(self, folder, *flags, state=None, access=("--insecure",), **options):
        self.folder = Path(folder).resolve()
        self.root, self.state = self.folder / "root", state or self.folder / "state"
        self.root.mkdir(exist_ok=True)
        self.log = self.folder / "daemon.log"
        self.flags = [f"--state-dir={self.state}", f"--data-root={self.root}", *access, *flags]
        if not any(str(flag).startswith("--devices") for flag in flags):
            self.flags.append("--devices=cpu")
        self.options = options
        self.link = Link()
        self.server = f"--server={self.link.address}"
        self.daemon = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.link.close()

    def start(self):
        self.daemon = Daemon(*self.flags, log=self.log, **self.options)
        self.link.port = int(self.daemon.tcp.rpartition(":")[2])

    def stop(self, kill=False):
        if self.daemon is not None:
            if kill:
                self.daemon.process.kill()
            self.link.port = None
            self.daemon.__exit__()
            self.daemon = None

    def restart(self, kill=False):
        self.stop(kill)
        self.start()

    def run(self, *command, **options):
        return quantctl(*command, self.server, "--remote", **options)

    def attach(self, *command):
        words = [QUANTCTL, *map(str, command), self.server, "--remote"]
        return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def submit(self, *command):
        (id,) = self.run(*command, "--detach").stdout.splitlines()
        return id

    def jobs(self, *words, **options):
        return quantctl("jobs", *words, self.server, **options)

    def show(self, id):
        return quantctl_json("jobs", "show", id, self.server)

    def list(self):
        return quantctl_json("jobs", "list", self.server)

    def await_state(self, id, state):
        wait_for(lambda: self.show(id)["state"] == state)

    def processes(self):
        """The ids and the commands of all that run for each job."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                where = os.readlink(folder / "cwd")
                if job := re.match(rf"{re.escape(str(self.state))}/jobs/(\w+)/", where):
                    command = (folder / "cmdline").read_text().replace("\0", " ")
                    found.setdefault(job[1], {})[int(folder.name)] = command
        return found

    def leaders(self):
        """Of those, the ones that the daemon started. A fork has their command for a moment."""
        found = {}
        for job, commands in self.processes().items():
            for pid, command in commands.items():
                with contextlib.suppress(OSError):
                    if "run-stored" in command and os.getpgid(pid) == pid:
                        found.setdefault(job, []).append(pid)
        return found

    def leftovers(self):
        """What no job that has ended may leave."""
        kept = re.compile(r"jobs(/(lock|socket|\w{16}(/(job|result)\.json)?))?")
        names = (str(path.relative_to(self.state)) for path in self.state.rglob("*"))
        found = [name for name in names if not kept.fullmatch(name)]
        found += [*self.root.rglob(".quantd*"), *self.root.rglob("*.tmp")]
        return [*found, *self.processes().items()]

    def record(self, id):
        return json.loads((self.state / "jobs" / id / "job.json").read_text())
