"""`rsdist run`: turns torchrun's flags into a plan for the launcher."""

import argparse
import functools
import math
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from rsdist.backends.xla import gpus
from rsdist.control.address import LOOPBACK
from rsdist.identity import master_port, variable
from rsdist.launch import cores, runner
from rsdist.launch.nodes import JobSpec
from rsdist.launch.supervisor import GRACE_SECONDS, MAX_RANKS
from rsdist.runtime import places
from rsdist.timeouts import DEFAULT_TIMEOUT, as_seconds

_RENDEZVOUS_PORT = 29400

_ONE_STREAM = "every line starts with its rank, so redirect the output or filter it with grep"
_REFUSED = {
    "log-dir": _ONE_STREAM,
    "redirects": _ONE_STREAM,
    "tee": _ONE_STREAM,
    "local-ranks-filter": _ONE_STREAM,
    "monitor-interval": "a failed rank is noticed at once, so leave it out",
    "start-method": "ranks are always fresh interpreters, so leave it out",
    "rdzv-conf": "for a timeout, use --rdzv-timeout",
    "local-addr": "to choose the address, set GLOO_SOCKET_IFNAME",
    "shutdown-timeout": "use --grace-period",
    "world-size": "give the ranks on each machine with -n, and the machines with --nnodes",
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script as several ranks",
        description="Runs a script as the ranks of a job. Flags may be spelled with underscores.",
        usage="rsdist run [-n N] [OPTION ...] SCRIPT [ARG ...]",
        allow_abbrev=False,
    )
    option = functools.partial(_option, parser)
    option("nproc-per-node", "N", _rank_count, 1, "ranks on this machine, or gpu, cpu or auto")
    option("nnodes", "N", _node_count, 1, "machines, each with its own `rsdist run`")
    option("node-rank", "N", _whole(0), None, "this machine's number (default: by arrival)")
    option("master-addr", "HOST", str.strip, None, "the host of node 0")
    option("master-port", "PORT", _whole(0, 65535), None, "default: a free one, or 29500 for nodes")
    option("rdzv-endpoint", "HOST[:PORT]", str.strip, None, "both of those in one")
    option("rdzv-backend", "NAME", _backend, None, "c10d or static, which are alike here")
    option("rdzv-id", "NAME", str.strip, None, "a name on which all nodes must agree")
    option("rdzv-timeout", "SECONDS", _seconds, DEFAULT_TIMEOUT, "how long nodes wait to meet")
    option("max-restarts", "N", _whole(0), 0, "how often to restart all ranks after a failure")
    option("grace-period", "SECONDS", _seconds, GRACE_SECONDS, "ranks' time to end by themselves")
    _switch(parser, "standalone", "one machine and a free port, whatever address is given")
    _switch(parser, "module", "SCRIPT is a module, as with python -m")
    _switch(parser, "no-python", "SCRIPT is a program of its own")
    _switch(parser, "no-pin", "let every rank run on all cores")
    for name, advice in _REFUSED.items():
        _add(parser, name, argparse.SUPPRESS, nargs="?", const="", type=_refusing(advice))
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=functools.partial(_run, parser))


_ALIASES = {"nproc-per-node": ["-n"], "module": ["-m"]}
_UNLISTED_ALIASES = {"nproc-per-node": ["-np", "--nproc", "--nprocs"]}


def _add(parser: argparse.ArgumentParser, name: str, text: str, **settings: Any) -> None:
    listed = parser.add_argument(*_ALIASES.get(name, []), f"--{name}", help=text, **settings)
    others = [f"--{listed.dest}"] if "-" in name else []
    if others := others + _UNLISTED_ALIASES.get(name, []):
        settings["default"] = argparse.SUPPRESS
        parser.add_argument(*others, dest=listed.dest, help=argparse.SUPPRESS, **settings)


def _option(
    parser: argparse.ArgumentParser,
    name: str,
    metavar: str,
    convert: Callable[[str], Any],
    default: Any,
    text: str,
) -> None:
    text += "" if default is None else f" (default: {default:g})"
    # Kubeflow configures torchrun through such variables.
    default = variable(f"PET_{name.upper().replace('-', '_')}") or default
    _add(parser, name, text, metavar=metavar, type=convert, default=default)


def _switch(parser: argparse.ArgumentParser, name: str, text: str) -> None:
    _add(parser, name, text, action="store_true")


def _refusing(advice: str) -> Callable[[str], NoReturn]:
    def refuse(_: str) -> NoReturn:
        raise argparse.ArgumentTypeError(f"rsdist has no such flag: {advice}")

    return refuse


def _whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def convert(text: str) -> int:
        with suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, not {text!r}")

    return convert


def _seconds(text: str) -> float:
    with suppress(ValueError):
        seconds = float(text.strip().lower().removesuffix("s"))
        return seconds and as_seconds(seconds)
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")


def _rank_count(text: str) -> int:
    word = text.strip().lower()
    if word not in ("gpu", "cpu", "auto"):
        return _whole(1, MAX_RANKS)(text)
    if word != "cpu" and gpus.visible():
        return len(gpus.visible())
    if word == "gpu":
        raise argparse.ArgumentTypeError("CUDA shows no GPU; check CUDA_VISIBLE_DEVICES")
    return len(cores.available())


def _node_count(text: str) -> int:
    least, *most = map(_whole(1, 100_000), text.split(":"))
    if most not in ([], [least]):
        raise argparse.ArgumentTypeError(f"the set of nodes is fixed: give one number, not {text}")
    return least


def _backend(text: str) -> str:
    if text.strip().lower() not in ("c10d", "static"):
        raise argparse.ArgumentTypeError(f"rsdist has c10d and static, not {text!r}")
    return text


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.no_pin:
        os.environ["RSDIST_PIN_CORES"] = "0"
    late = [word for word in arguments.command if re.match(r"-np?\d*$|--nproc", word)]
    if late and arguments.nproc_per_node == 1:
        print(
            f"rsdist: starting one rank. {late[0]} comes after the script, so the script gets it.",
            file=sys.stderr,
        )
    try:
        return runner.run(_command(arguments), _plan(arguments), arguments.grace_period)
    except BrokenPipeError:
        # As in `rsdist run ... | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError) as error:
        parser.error(str(error))


def _command(arguments: argparse.Namespace) -> list[str]:
    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not words:
        raise ValueError("name a script, as in `rsdist run -n 2 train.py`")
    if arguments.no_python:
        if arguments.module:
            raise ValueError("-m runs a Python module, so it cannot go with --no-python")
        if not shutil.which(words[0]):
            raise ValueError(f"{words[0]!r} is not a program that can be run")
        return words
    if arguments.module:
        return [sys.executable, "-m", *words]
    if os.path.basename(words[0]).rstrip("0123456789.") == "python" and shutil.which(words[0]):
        return words  # `rsdist run -n 2 python train.py`, as one writes for mpiexec.
    if not os.path.exists(words[0]):
        raise ValueError(f"there is no file {words[0]!r} (-m runs a module, --no-python a program)")
    return [sys.executable, *words]


def _plan(arguments: argparse.Namespace) -> JobSpec:
    nodes, node = arguments.nnodes, arguments.node_rank
    if arguments.standalone and nodes > 1:
        raise ValueError(f"--standalone means one machine, but --nnodes is {nodes}")
    if node is not None and node >= nodes:
        raise ValueError(f"--node-rank {node} must be below --nnodes {nodes}")
    host, port = (None, None) if arguments.standalone else _given_address(arguments)
    if nodes == 1:
        node, port = 0, port or 0
        host = host if host and places.names_loopback(host) else LOOPBACK
    else:
        host, port = _address_for_nodes(host, port, bool(arguments.rdzv_endpoint))
    settings = (arguments.max_restarts, arguments.rdzv_id, arguments.rdzv_timeout)
    return JobSpec(arguments.nproc_per_node, host, port, nodes, node, *settings)


def _given_address(arguments: argparse.Namespace) -> tuple[str | None, int | None]:
    # As in torchrun, the endpoint wins.
    text = arguments.rdzv_endpoint or arguments.master_addr
    host, port = places.split_address(text) if text else (None, None)
    if not arguments.rdzv_endpoint and port and arguments.master_port not in (None, port):
        raise ValueError(f"--master-addr {text} and --master-port name different ports")
    return host, arguments.master_port if port is None else port


def _address_for_nodes(host: str | None, port: int | None, endpoint: bool) -> tuple[str, int]:
    host = host or variable("MASTER_ADDR") or places.slurm_master()
    if host is None:
        raise ValueError("several nodes need --master-addr HOST, the host of node 0, on each")
    if port == 0:
        raise ValueError("several nodes need a port that all of them know, not 0")
    return host, port or (_RENDEZVOUS_PORT if endpoint else master_port() or places.default_port())
