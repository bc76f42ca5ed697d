"""Two machines on one: namespaces with their own network, host name and temporary folder, joined by a veth pair.

Neither has a route to anywhere else. The kernel runs on `alpha`; `beta` cannot see its files.
"""

import contextlib
import functools
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import kernel
import psutil
from kernel import wait_until

ADDRESSES = {"alpha": "10.213.0.1", "beta": "10.213.0.2"}
SSHD = "/usr/sbin/sshd"


def why_not():
    if os.geteuid() != 0:
        return "only root can make network namespaces"
    if missing := [tool for tool in ("ip", "unshare", "nsenter", "ssh", SSHD) if not shutil.which(tool)]:
        return f"needs {', '.join(missing)}"
    refused = subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode
    return "this system allows no namespaces" if refused else None


class Machine:
    def __init__(self, name, site):
        self.name, self.address, self._site = name, ADDRESSES[name], site
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()
        self._network = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        assert self._network != os.readlink("/proc/self/ns/net")
        self.prefix = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", "--uts"]
        self._started = []
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        self.run("mount", "--bind", site.shared / "hosts", "/etc/hosts")
        self.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
        self.run("mkdir", "/run/sshd")

    def run(self, *command):
        return subprocess.run([*self.prefix, *map(str, command)], check=True, capture_output=True, text=True).stdout

    def start(self, *command):
        with open(self._site.shared / f"{self.name}.log", "ab") as log:
            env = {**os.environ, **self._site.env}
            command = [*self.prefix, *map(str, command)]
            self._started.append(subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log))

    def processes(self, mentioning=""):
        """Whatever is in this namespace was started by these tests."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                inside = os.readlink(f"/proc/{process.pid}/ns/net") == self._network and process.pid != self.holder.pid
                if inside and mentioning in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def of_the_pool(self):
        return self.processes("nbddp._node.agent") + self.processes("nbddp._rank")

    def crash(self):
        def all_killed():
            for process in (left := self.processes()):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return not left

        wait_until(all_killed)
        while self._started:
            self._started.pop().wait()


class Site:
    def __init__(self):
        # Short, because Ray and the kernel keep sockets in it.
        self._root = Path(tempfile.mkdtemp(prefix="site", dir="/tmp"))
        self.shared, self.own = self._root / "keys", self._root / "t"
        self.work = self.own / "work"
        for folder in (self.shared, self.work):
            folder.mkdir(parents=True)
        hosts = [("127.0.0.1", "localhost"), *((address, name) for name, address in ADDRESSES.items())]
        (self.shared / "hosts").write_text("".join(f"{address} {name}\n" for address, name in hosts))
        self.env = {"TMPDIR": str(self.own), "IPYTHONDIR": str(self.own / "ipython"), "CUDA_VISIBLE_DEVICES": ""}
        self.env |= {"RAY_TMPDIR": str(self.own), "RAY_USAGE_STATS_ENABLED": "0"}
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.env |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}  # sshd would drop it
        self.machines = self.alpha, self.beta = Machine("alpha", self), Machine("beta", self)
        self.beta.run("mount", "-t", "tmpfs", "tmpfs", self.own)
        self.alpha.run("ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", self.beta.holder.pid)
        for machine in self.machines:
            machine.run("ip", "address", "add", f"{machine.address}/24", "dev", "wire")
            machine.run("ip", "link", "set", "wire", "up")

    def link(self, state):
        self.beta.run("ip", "link", "set", "wire", state)

    @contextlib.contextmanager
    def limited_to(self, rate):
        for machine in self.machines:
            machine.run(
                "tc", "qdisc", "add", "dev", "wire", "root", "tbf", "rate", rate, "burst", "1mb", "latency", "50ms"
            )
        try:
            yield
        finally:
            for machine in self.machines:
                machine.run("tc", "qdisc", "del", "dev", "wire", "root")

    def traffic(self):
        """Bytes so far to beta, and from it."""
        lines = Path(f"/proc/{self.beta.holder.pid}/net/dev").read_text().splitlines()
        counts = next(line.split(":")[1].split() for line in lines if "wire:" in line)
        return int(counts[0]), int(counts[8])

    def open_notebook(self):
        """The front end is outside the namespace, so it talks to the kernel through files, not ports."""
        manager = functools.partial(kernel.KernelManager, transport="ipc", ip=str(self.shared / "kernel"))
        with mock.patch.object(kernel, "KernelManager", manager):
            return kernel.Notebook(self.work, self.env, [*self.alpha.prefix, f"--wd={self.work}"])

    def close(self):
        for machine in self.machines:
            machine.crash()
            machine.holder.communicate()
        shutil.rmtree(self._root)


class OverSsh:
    options = "--ipyparallel client"

    def __init__(self, site, notebook):
        self._site, self._notebook, keys = site, notebook, site.shared
        for name in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
        (keys / "known").write_text(f"alpha,beta {(keys / 'host.pub').read_text()}")
        (keys / "ssh").write_text(f"IdentityFile {keys}/user\nUserKnownHostsFile {keys}/known\nBatchMode yes\n")
        variables = " ".join(f"{name}={value}" for name, value in site.env.items())
        (keys / "sshd").write_text(
            f"HostKey {keys}/host\nAuthorizedKeysFile {keys}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
            f"PidFile none\nSubsystem sftp internal-sftp\nSetEnv {variables}\n"
        )
        for machine in site.machines:
            self._start_sshd(machine)
        notebook.run(f"""
            import ipyparallel as ipp
            _cluster = ipp.Cluster(engines="ssh", controller_ip={site.alpha.address!r}, log_level=40)
            _ssh = _cluster.config.SSHEngineSetLauncher
            _ssh.ssh_args = _ssh.scp_args = ["-F", "{keys}/ssh"]
            _ssh.remote_python, _ssh.remote_profile_dir = {sys.executable!r}, "{site.own}/engine"
            _cluster.start_controller_sync()
            client = _cluster.connect_client_sync()
        """)
        for machine in site.machines:
            self._start_engine(machine)

    def _start_sshd(self, machine):
        machine.start(SSHD, "-D", "-e", "-f", self._site.shared / "sshd", "-o", f"ListenAddress={machine.address}")
        wait_until(lambda: f"{machine.address}:22" in machine.run("ss", "-ltn"))

    def _start_engine(self, machine):
        self._notebook.run(f"""
            _known, _ssh.engines = set(client.ids), {{{machine.name!r}: 1}}
            _cluster.start_engines_sync(1)
            while _known >= set(client.ids):
                time.sleep(0.05)
        """)

    def bring_beta_back(self):
        self._start_sshd(self._site.beta)
        self._start_engine(self._site.beta)


class OnRay:
    options = "--ray --nodes 2"

    def __init__(self, site, notebook):
        self._site, self._notebook, self._head = site, notebook, f"{site.alpha.address}:6379"
        self._start(site.alpha, "--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats")
        wait_until(lambda: site.alpha.processes("raylet/raylet"), 120)
        notebook.run(f"import ray\nray.init({self._head!r}, logging_level=40, log_to_driver=False)")
        self.bring_beta_back()

    def _start(self, machine, *options):
        sizes = ("--num-cpus=2", "--object-store-memory=100000000", f"--node-ip-address={machine.address}")
        machine.start(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *sizes, *options)

    def bring_beta_back(self):
        known = self._notebook.value("len(ray.nodes())")
        self._start(self._site.beta, f"--address={self._head}")
        wait_until(lambda: self._notebook.value("len(ray.nodes())") > max(known, 1), 120)
