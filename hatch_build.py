"""Compiles the native core when the package is built, with the C compiler in the `ziglang` package.

As a script: `python hatch_build.py [MACHINE OUTPUT]`, where MACHINE is x86_64 or aarch64.
"""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "rsdist/backends/shm/native"
LIBRARY = SOURCES / "librsdist.so"
MACHINES = ("x86_64", "aarch64")
# The oldest that jaxlib's wheels run on.
GLIBC = "2.27"

FLAGS = [
    *("-std=gnu2x", "-D_GNU_SOURCE", "-O3", "-Wall", "-Wextra", "-Werror"),
    "-ffp-contract=off",  # A fused multiply-add would make the bits depend on the CPU.
    "-mcpu=baseline",  # Faster instructions are chosen at run time.
    *("-shared", "-fPIC", "-fvisibility=hidden", "-s"),
]


def compile_core(machine: str, output: Path) -> None:
    compiler = [sys.executable, "-m", "ziglang", "cc", f"--target={machine}-linux-gnu.{GLIBC}"]
    sources = sorted(SOURCES.glob("*.c"))
    subprocess.run([*compiler, *FLAGS, *sources, "-o", output], check=True)


class NativeCore(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        machine = platform.machine()
        if sys.platform == "linux" and machine in MACHINES:
            compile_core(machine, LIBRARY)
            build_data["artifacts"].append(LIBRARY.relative_to(self.root).as_posix())
            build_data.update(pure_python=False, tag=f"py3-none-linux_{machine}")


if __name__ == "__main__":
    machine, output = sys.argv[1:] or (platform.machine(), str(LIBRARY))
    compile_core(machine, Path(output))
