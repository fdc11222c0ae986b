"""`rsdist run`: turns torchrun's flags into settings for the launcher."""

import argparse
import functools
import itertools
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from rsdist.cli import flags
from rsdist.control.address import LOOPBACK, is_loopback
from rsdist.identity import master_port, switch_variable, variable
from rsdist.launch import runner
from rsdist.launch.output import console, say
from rsdist.launch.protocol import JobSpec
from rsdist.launch.supervisor import POLL_SECONDS, Supervision
from rsdist.runtime import places
from rsdist.timeouts import DEFAULT_TIMEOUT, GRACE_SECONDS

_RENDEZVOUS_PORT = 29400
# Its `sitecustomize` hands a script's `jax.distributed.initialize` to rsdist.
_STARTUP = os.path.join(os.path.dirname(places.__file__), "jax", "startup")

# By these JAX's own call would give all of a node's ranks the launcher's number.
_SCHEDULERS = ("SLURM_LOCALID", "OMPI_MCA_orte_hnp_uri", "OMPI_COMM_WORLD_LOCAL_RANK")

_ADVICE = {
    "--start-method": "Ranks are always fresh interpreters, so leave it out.",
    "--shutdown-timeout": "Use --grace-period.",
    "--world-size": "Give the ranks on each machine with -n, and the machines with --nnodes.",
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script as several ranks",
        description="Runs a script as the ranks of a job. Flags may be spelled with underscores.",
        usage="rsdist run [-n N] [OPTION ...] SCRIPT [ARG ...]",
        allow_abbrev=False,
    )

    def option(name: str, metavar: str, convert: Any, text: str, default: Any = None) -> None:
        text += "" if default is None else f" (default: {default:g})"
        # Kubeflow configures torchrun through such variables.
        default = variable(f"PET_{name.upper().replace('-', '_')}") or default
        _add(parser, name, text, metavar=metavar, type=convert, default=default)

    option("nproc-per-node", "N", flags.rank_count, "ranks on this machine, or gpu, cpu or auto", 1)
    option("nnodes", "N", flags.node_range, "machines, each with a launcher; or MIN:MAX")
    option("min-ranks", "M", flags.whole(1), "go on while M ranks live: see rsdist.elastic")
    option("node-rank", "N", flags.whole(0), "this machine's number (default: by arrival)")
    option("master-addr", "HOST", str.strip, "the host of node 0")
    option("master-port", "PORT", flags.whole(0, 65535), "default: a free one, or 29500 for nodes")
    option("rdzv-endpoint", "HOST[:PORT]", str.strip, "both of those in one")
    option("rdzv-backend", "NAME", flags.backend, "c10d or static, which are alike here")
    option("rdzv-id", "NAME", str.strip, "a name on which all nodes must agree")
    option("rdzv-timeout", "SECONDS", flags.seconds, "how long nodes wait to meet", DEFAULT_TIMEOUT)
    option("max-restarts", "N", flags.whole(0), "restarts of all ranks, or elastic replacements", 0)
    option("grace-period", "SECONDS", flags.seconds, "how long ranks get to end", GRACE_SECONDS)
    option("rdzv-conf", "KEY=VALUE,...", flags.rendezvous_settings, "such as join_timeout=60")
    option("local-addr", "HOST", str.strip, "where other machines reach this one's ranks")
    option("monitor-interval", "SECONDS", flags.seconds, "the longest time between checks")
    option("role", "NAME", str.strip, "the ranks' ROLE_NAME")
    option("log-dir", "FOLDER", str, "where the log files go (default: a temporary folder)")
    option("redirects", "STREAMS", flags.streams, "to files: 1 stdout, 2 stderr, 3 both")
    option("tee", "STREAMS", flags.streams, "to files and the console; for each rank, 0:1,1:3")
    option("local-ranks-filter", "N,...", flags.local_ranks, "show only these ranks' output")
    switch = functools.partial(_add, parser, action="store_true")
    switch("standalone", "one machine and a free port, whatever address is given")
    switch("module", "SCRIPT is a module, as with python -m")
    switch("no-python", "SCRIPT is a program of its own")
    switch("no-pin", "let every rank run on all cores")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=functools.partial(_run, parser), advice=_ADVICE)


_ALIASES = {"nproc-per-node": ["-n"], "module": ["-m"], "redirects": ["-r"], "tee": ["-t"]}
_UNLISTED_ALIASES = {"nproc-per-node": ["-np", "--nproc", "--nprocs"]}


def _add(parser: argparse.ArgumentParser, name: str, text: str, **settings: Any) -> None:
    listed = parser.add_argument(*_ALIASES.get(name, []), f"--{name}", help=text, **settings)
    others = [f"--{listed.dest}"] if "-" in name else []
    if others := others + _UNLISTED_ALIASES.get(name, []):
        settings["default"] = argparse.SUPPRESS
        parser.add_argument(*others, dest=listed.dest, help=argparse.SUPPRESS, **settings)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.no_pin:
        os.environ["RSDIST_PIN_CORES"] = "0"
    late = [word for word in arguments.command if re.match(r"-np?\d*$|--nproc", word)]
    if late and arguments.nproc_per_node == 1:
        say(f"starting one rank. {late[0]} comes after the script, so the script gets it.")
    try:
        return runner.run(_command(arguments), _spec(arguments), _supervision(arguments))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    finally:
        console.flush()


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
        options = "".join(itertools.takewhile(re.compile("-[A-Za-z]+$").match, words[1:]))
        if set(options) & set("IES"):
            say("with -I, -E or -S, jax.distributed.initialize stays JAX's: use rsdist.initialize")
        return words  # `rsdist run -n 2 python train.py`, as one writes for mpiexec.
    if not os.path.exists(words[0]):
        raise ValueError(f"there is no file {words[0]!r} (-m runs a module, --no-python a program)")
    return [sys.executable, *words]


def _supervision(arguments: argparse.Namespace) -> Supervision:
    if min(arguments.local_ranks_filter or [0]) >= arguments.nproc_per_node:
        raise ValueError(
            f"--local-ranks-filter would hide all output: with -n {arguments.nproc_per_node}, "
            f"the last local rank is {arguments.nproc_per_node - 1}"
        )
    redirects, tee, every = arguments.redirects or set(), arguments.tee or set(), flags.streams("3")
    if arguments.log_dir and arguments.redirects is arguments.tee is None:
        tee = every
    shown = arguments.local_ranks_filter or range(arguments.nproc_per_node)
    hidden = (redirects - tee) | {stream for stream in every if stream[0] not in shown}
    given = {"ROLE_NAME": arguments.role, "RSDIST_LOCAL_ADDR": arguments.local_addr}
    variables: dict[str, str | None] = {name: value for name, value in given.items() if value}
    if switch_variable("RSDIST_ADOPT_JAX") is not False:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.getenv("PYTHONPATH")]))
        for name in filter(os.getenv, _SCHEDULERS):  # The `sitecustomize` puts them back.
            variables |= {name: None, f"RSDIST_HIDDEN_{name}": os.environ[name]}
    return Supervision(
        arguments.grace_period,
        arguments.monitor_interval or POLL_SECONDS,
        variables,
        log_folder=_new_log_folder(arguments) if redirects or tee else Path(),
        logged=redirects | tee,
        hidden=hidden,
    )


def _new_log_folder(arguments: argparse.Namespace) -> Path:
    """A folder of this launcher's own, so that no earlier log is overwritten."""
    parent = Path(arguments.log_dir or tempfile.gettempdir()).expanduser()
    parent.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^\w.-]", "_", arguments.rdzv_id or "rsdist")
    folder = tempfile.mkdtemp(prefix=f"{name}_", dir=parent)
    say(f"the ranks' logs are in {folder}")
    return Path(folder)


def _spec(arguments: argparse.Namespace) -> JobSpec:
    conf = arguments.rdzv_conf or {}
    fewest, nodes = arguments.nnodes or (1, 1)
    node = 0 if conf.get("is_host") else arguments.node_rank
    min_ranks = arguments.min_ranks or (fewest if fewest < nodes else None)
    if nodes == 1 and (min_ranks or 0) > arguments.nproc_per_node:
        raise ValueError(f"--min-ranks {min_ranks} exceeds the {arguments.nproc_per_node} of -n")
    if arguments.standalone and nodes > 1:
        raise ValueError(f"--standalone means one machine, but --nnodes is {nodes}")
    if node is not None and node >= nodes:
        raise ValueError(f"--node-rank {node} must be below --nnodes {nodes}")
    beats = conf.get("keep_alive_interval", 5) * conf.get("keep_alive_max_attempt", 4)
    return JobSpec(
        arguments.nproc_per_node,
        *_address(arguments, nodes),
        nodes,
        0 if nodes == 1 else node,
        arguments.max_restarts,
        arguments.rdzv_id,
        timeout=conf.get("join_timeout", conf.get("timeout", arguments.rdzv_timeout)),
        silence=conf.get("read_timeout", beats),
        may_serve=conf.get("is_host", True),
        min_ranks=min_ranks,
        min_nodes=fewest if fewest < nodes else None,
        last_call=conf.get("last_call_timeout", JobSpec.last_call),
    )


def _address(arguments: argparse.Namespace, nodes: int) -> tuple[str, int]:
    """Where node 0 serves the store. As in torchrun, the endpoint wins."""
    if arguments.standalone:
        return LOOPBACK, 0
    endpoint = arguments.rdzv_endpoint
    text = endpoint or arguments.master_addr
    host, port = places.split_address(text) if text else (None, None)
    if not endpoint and port and arguments.master_port not in (None, port):
        raise ValueError(f"--master-addr {text} and --master-port name different ports")
    port = arguments.master_port if port is None else port
    if nodes == 1:
        return host if host and is_loopback(host) else LOOPBACK, port or 0
    host = host or variable("MASTER_ADDR") or places.slurm_master()
    if host is None:
        raise ValueError("several nodes need --master-addr HOST, the host of node 0, on each")
    if port == 0:
        raise ValueError("several nodes need a port that all of them know, not 0")
    return host, port or (_RENDEZVOUS_PORT if endpoint else master_port() or places.default_port())
