"""A Slurm cluster of two nodes on loopback, each with two pretended GPUs."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.deploy.servers import Servers, debian, debian_environment, free_port, run
from tests.support.programs import QUANTCTL

NODES = ["gpu1", "gpu2"]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
# A requeued job waits until its last credential has expired.
AuthInfo=socket={folder}/munge.sock,cred_expire=5
MessageTimeout=60
PluginDir={plugins}
PlugStackConfig=/dev/null
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=gpu1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:2 Port={ports[1]}
NodeName=gpu2 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:2 Port={ports[2]}
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm(Servers):
    def __init__(self, folder):
        host = socket.gethostname()
        if os.getuid() != 0 or socket.gethostbyname(host) != "127.0.0.1":
            pytest.skip("slurmd needs root, and listens on the host name, which must be 127.0.0.1")
        self.env = debian_environment() | {"SLURM_CONF": f"{folder}/slurm.conf"}
        self.env["PATH"] = f"{Path(QUANTCTL).parent}:{self.env['PATH']}"
        super().__init__(folder, self.env)
        self.folder, self.own_ports = folder, [free_port() for _ in range(3)]
        plugins = debian("usr/lib/x86_64-linux-gnu/slurm-wlm")
        config = CONFIG.format(host=host, ports=self.own_ports, folder=folder, plugins=plugins)
        (folder / "slurm.conf").write_text(config)
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

    def boot(self):
        self.run("mungekey", f"--keyfile={self.folder}/munge.key")
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        listen = [f"--socket={self.folder}/munge.sock", "--origin=127.0.0.1"]
        # --force, because the test's folder is closed to other users.
        self.start("munged", "--foreground", "--force", *files, *listen)
        self.until((self.folder / "munge.sock").exists)
        # The daemons know what they are by their names, which Debian gives them with links.
        for name in ("slurmctld", "slurmd", "slurmstepd"):
            (self.folder / name).symlink_to(debian(f"usr/sbin/{name}-wlm"))
        self.start(self.folder / "slurmctld", "-D", "-i")
        for node in NODES:
            self.start(self.folder / "slurmd", "-D", "-N", node, "-d", self.folder / "slurmstepd")
        self.until(lambda: self.ports() >= set(self.own_ports))
        self.until(lambda: self.run("sinfo", "-hN", "-o%t").split() == ["idle"] * len(NODES))

    def __exit__(self, *_):
        # A job's slurmstepd is nobody's child, and would outlive the servers.
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(["scancel", "--partition=all"], env=self.env, timeout=10, check=False)
        super().__exit__()

    def run(self, *command, code=0, **variables):
        return run(*command, code=code, env=self.env | variables, cwd=self.folder).stdout.strip()

    def finish(self, job):
        """Waits for a job, and gives scontrol's fields for each of its tasks."""

        def ended():
            self.ports()
            lines = self.run("scontrol", "--oneliner", "show", "job", job).splitlines()
            tasks = [dict(w.split("=", 1) for w in line.split() if "=" in w) for line in lines]
            active = ("PENDING", "RUNNING", "COMPLETING", "REQUEUED")
            return not any(task["JobState"] in active for task in tasks) and tasks

        return sorted(self.until(ended), key=lambda task: task.get("ArrayTaskId"))
