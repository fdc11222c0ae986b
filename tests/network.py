"""Two machines, as network namespaces joined by a veth pair. Making them needs root."""

import contextlib
import ctypes
import secrets
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.processes import run

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
HOSTNAMES = ["alpha", "beta"]


def ip(*words):
    subprocess.run(["ip", *words], check=True, timeout=30)


class Machines:
    """As on Debian, each machine's own name resolves to loopback. Both have an interface `wire`."""

    def __init__(self):
        self.names = [f"rsdist-{secrets.token_hex(4)}" for _ in ADDRESSES]

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            self.folder = Path(tempfile.mkdtemp())
            undo.callback(shutil.rmtree, self.folder)
            for name in self.names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            first, second = (["wire", "netns", name] for name in self.names)
            ip("link", "add", *first, "type", "veth", "peer", "name", *second)
            for index, name in enumerate(self.names):
                ip("-n", name, "address", "add", f"{ADDRESSES[index]}/24", "dev", "wire")
                ip("-n", name, "link", "set", "lo", "up")
                ip("-n", name, "link", "set", "wire", "up")
                (self.folder / name).write_text(
                    f"127.0.0.1 localhost\n127.0.1.1 {HOSTNAMES[index]}\n"
                    f"{ADDRESSES[1 - index]} {HOSTNAMES[1 - index]}\n"
                )
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def prefix(self, index):
        """Words that make a command run on a machine."""
        script = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && exec "$@"'
        entry = ["ip", "netns", "exec", self.names[index], "unshare", "--uts"]
        return [*entry, "sh", "-c", script, "sh", self.folder / self.names[index], HOSTNAMES[index]]

    def run(self, command_for, **settings):
        """Runs `command_for(index)` on both machines at once, and returns all their output."""
        with ThreadPoolExecutor(2) as pool:
            runs = [pool.submit(run, *self.prefix(i), *command_for(i), **settings) for i in (0, 1)]
        return "".join(each.result().stdout for each in runs)

    def enter(self, index):
        """Moves this process to a machine."""
        with open(f"/run/netns/{self.names[index]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def cut(self):
        ip("-n", self.names[0], "link", "set", "wire", "down")

    def limit(self, rate, burst="256kb"):
        for name in self.names:
            shaping = ["root", "tbf", "rate", rate, "burst", burst, "latency", "50ms"]
            subprocess.run(["tc", "-n", name, "qdisc", "add", "dev", "wire", *shaping], check=True)
