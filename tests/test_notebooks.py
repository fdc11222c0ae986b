"""Runs the notebooks in real kernels, and checks what is stored in them."""

import contextlib
import re
import sys
import time

import nbformat
import psutil
import pytest
from jupyter_client import KernelManager

from harness import processes

NOTEBOOKS = sorted((processes.ROOT / "notebooks").glob("*.ipynb"))
DEADLINE = 120
# What each must show, when it is run and as it is stored: how many images and tables, and text.
EXPECTED = {
    "1_collectives": (11, 1, ["[90 93]", "add_neighbours:2"]),
    "2_training": (3, 1, ["recipe: 4.000 times", "rsdist: 1.000 times", "1 collective.", "196"]),
    "3_processes": (0, 0, ["from rank 1", "[0, 10]", "[4.0, 4.0]", "MismatchError", "float32[4]"]),
    "4_parallelism": (4, 4, ["[31 20 12  1]", "stencil equals one device", "53.12 KiB"]),
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


class Kernel:
    """A kernel of this interpreter, with its files in `folder`."""

    def __init__(self, folder):
        self.manager = KernelManager(connection_file=str(folder / "kernel.json"))
        self.manager.kernel_spec.argv[0] = sys.executable  # Not that of a user's own kernel.
        self.manager.start_kernel(cwd=folder, env=processes.environment(IPYTHONDIR=folder))
        self.client = self.manager.client()

    def run(self, code):
        """A cell's outputs, as a notebook would store them."""
        outputs = []

        def keep(message):
            with contextlib.suppress(ValueError):  # Not every message is an output.
                outputs.append(nbformat.v4.output_from_msg(message))

        reply = self.client.execute_interactive(code, output_hook=keep, timeout=DEADLINE)["content"]
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
        return outputs

    def run_notebook(self, path):
        return [output for cell in code_cells(path) for output in self.run(cell.source)]


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.client.start_channels()
        kernel.client.wait_for_ready(DEADLINE)
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def code_cells(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def text_of(outputs):
    return "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


def check_outputs(path, outputs):
    images, tables, phrases = EXPECTED[path.stem]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (images, tables)
    for phrase in phrases:
        assert phrase in text_of(outputs)
    assert "Warning" not in text_of(outputs)


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * (p.stem[0] == "4")) for p in NOTEBOOKS],
)
@pytest.mark.long
def test_it_runs_in_a_fresh_kernel(kernel, path):
    check_outputs(path, kernel.run_notebook(path))


@pytest.mark.slow
def test_they_run_backwards_in_one_kernel(kernel):
    for path in [*reversed(NOTEBOOKS), NOTEBOOKS[-1]]:
        check_outputs(path, kernel.run_notebook(path))


@each_notebook
def test_it_is_stored_with_small_outputs_that_name_no_machine(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    check_outputs(path, outputs)
    assert path.stat().st_size < 300_000
    assert not re.search(r"/\w+/|\bpid\b|0x[0-9a-f]{6}", text_of(outputs))


@pytest.mark.long
def test_an_interrupt_ends_the_ranks_and_leaves_the_kernel_usable(kernel, tmp_path):
    kernel.run("""
import os, pathlib, time
import rsdist, rsdist.compat as dist

kept = 21

def stuck(rank):
    dist.init_process_group("gloo")
    pathlib.Path(f"{os.getpid()}.rank").touch()
    dist.barrier() if rank == 0 else time.sleep(600)
""")
    kernel.client.execute("rsdist.spawn(stuck, nprocs=2)", stop_on_error=False)
    deadline = time.monotonic() + DEADLINE
    while len(ranks := {int(file.stem) for file in tmp_path.glob("*.rank")}) < 2:
        assert time.monotonic() < deadline, "the ranks did not start"
        time.sleep(0.1)
    started = psutil.Process(kernel.manager.provisioner.pid).children(recursive=True)
    assert ranks <= {process.pid for process in started}

    kernel.manager.interrupt_kernel()
    assert kernel.client.get_shell_msg(timeout=30)["content"]["ename"] == "KeyboardInterrupt"
    assert not any(map(psutil.pid_exists, ranks))
    _, left = psutil.wait_procs(started, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    assert (
        text_of(kernel.run("rsdist.spawn(lambda rank: kept * (rank + 1), nprocs=2)")) == "[21, 42]"
    )
