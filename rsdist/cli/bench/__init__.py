"""`rsdist bench`: latency and bandwidth of the collectives."""

import argparse
import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from rsdist import identity
from rsdist.cli.bench import measure, report
from rsdist.cli.bench.cases import CASES
from rsdist.engine.names import resolve
from rsdist.launch.spawning import spawn

MAX_BYTES = 1 << 31

_OTHER_NAMES = {"sendrecv": "shift", "bcast": "broadcast"}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time the collectives",
        description="Verifies and times collectives, on the launcher's ranks or on new ones.",
    )
    add = parser.add_argument
    add("collectives", nargs="*", metavar="COLLECTIVE", help=f"all, or of: {', '.join(CASES)}")
    add("-n", "--ranks", "--nproc-per-node", type=int, help="ranks to start (default: 2)")
    add("--backend", help="nccl, gloo, tcp, shm or mpi (default: nccl with a GPU, else gloo)")
    add("--dtype", default="float32", help="(default: %(default)s)")
    add("--sizes", nargs="+", default=["8,4K,64K,1M,16M"], help="bytes; K, M and G count in 1024s")
    add("--mode", type=str.lower, choices=["eager", "pmap"], default="eager")
    add("--seconds", type=float, default=0.3, help="about this long a row (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--plot", type=Path, metavar="FILE", help="draw the results here (needs matplotlib)")
    parser.set_defaults(handler=functools.partial(_bench, parser))


def parse_sizes(text: str) -> list[int]:
    sizes = []
    for word in re.split(r"[,\s]+(?=\d)", text.strip(", ")):
        if not (
            match := re.fullmatch(r"([1-9][\d_]*(?:\.\d+)?|0\.\d+)\s*([kmg]?)i?b?", word.lower())
        ):
            raise ValueError(f"{word!r} is not a size. Write, for instance, --sizes 8,64K,1MiB")
        sizes.append(round(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")))
    if max(sizes) > MAX_BYTES:
        raise ValueError(f"the largest size is {report.size_text(MAX_BYTES)}")
    return sizes


def _bench(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    here = identity.from_environment()
    try:
        benchmark = _benchmark(arguments)
        _check_setting(arguments, here)
    except ValueError as error:
        parser.error(str(error))
    if here.launcher or here.world_size > 1:
        results = measure.run(benchmark)
    else:
        results = spawn(lambda _: measure.run(benchmark), nprocs=arguments.ranks or 2)[0]
    if here.rank == 0:
        print(report.table(results))
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2))
        if arguments.plot:
            curves = {
                name: [row for row in results["results"] if row["collective"] == name]
                for name in benchmark.collectives
            }
            report.plot(curves, report.title(results), arguments.plot)
    return 0


def _benchmark(arguments: argparse.Namespace) -> measure.Benchmark:
    backend, mode = resolve(arguments.backend).value, arguments.mode
    if mode == "pmap" and backend in ("shm", "mpi"):
        raise ValueError(
            f"pmap cannot span the ranks of {backend}. Use --backend gloo, tcp or nccl"
        )
    return measure.Benchmark(
        _collectives(",".join(arguments.collectives) or "all_reduce", mode),
        parse_sizes(" ".join(arguments.sizes)),
        _dtype(arguments.dtype),
        backend,
        mode,
        arguments.seconds,
    )


def _check_setting(arguments: argparse.Namespace, here: identity.Identity) -> None:
    if arguments.ranks is not None and arguments.ranks < 1:
        raise ValueError(f"-n must be at least 1, not {arguments.ranks}")
    if here.launcher and arguments.ranks not in (None, here.world_size):
        raise ValueError(f"the launcher started {here.world_size} ranks. Leave out -n")
    if not 0 < arguments.seconds <= 3600:
        raise ValueError(f"--seconds must be above 0 and at most 3600, not {arguments.seconds}")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs the viz extra. Run `pip install matplotlib`")
    for path in filter(None, [arguments.json, arguments.plot]):
        if here.rank == 0 and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: create the folder {path.parent} first")


def _collectives(text: str, mode: str) -> list[str]:
    runnable = [name for name, case in CASES.items() if case.eager or mode == "pmap"]
    known = {name.replace("_", ""): [name] for name in CASES} | {"all": runnable}
    known |= {other: [name] for other, name in _OTHER_NAMES.items()}
    names = []
    for word in filter(str.strip, text.split(",")):
        if not (found := known.get(re.sub(r"[\s_-]", "", word.lower()))):
            raise ValueError(f"{word!r} is not a collective. Choose from all, {', '.join(CASES)}")
        if found[0] not in runnable:
            raise ValueError(f"{found[0]} exists only as a pure function. Add --mode pmap")
        names += found
    return list(dict.fromkeys(names))


def _dtype(text: str) -> str:
    name = text.strip().lower()
    try:
        dtype = np.dtype(_SHORT_DTYPES.get(name, name))
    except TypeError:
        dtype = np.dtype(object)
    if dtype != np.bool_ and not jnp.issubdtype(dtype, jnp.number):
        raise ValueError(f"{text!r} is not a numeric dtype, such as float32, bfloat16 or int64")
    return dtype.name
