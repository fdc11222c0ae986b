"""Works out where a job's store is, from `init_method` and what the launcher set."""

import ipaddress
import os
import re
import socket
import stat
import sys
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import psutil

from rsdist.control.address import LOOPBACK, UnknownHostError, is_loopback, resolve
from rsdist.control.deadline import logger
from rsdist.errors import DistError
from rsdist.identity import (
    Identity,
    integer_variable,
    sagemaker_hosts,
    slurm_step,
    under_rsdist,
    variable,
)
from rsdist.stores.base import attempts
from rsdist.stores.server import EVERY_INTERFACE

DEFAULT_PORT = 29500

# What each MPI launcher gives to its ranks, and does not have itself.
_RANK_MARKS = {"openmpi": "OMPI_COMM_WORLD_RANK", "mpich": "MPI_LOCALRANKID"}


@dataclass(frozen=True)
class Endpoint:
    """A TCP store. `by_launcher` says that a launcher serves it; otherwise rank 0 does.

    With port 0 it takes a free port, and publishes that through JAX's coordinator.
    """

    host: str
    port: int
    by_launcher: bool = False


def locate(init_method: str | None, identity: Identity) -> Endpoint | Path | None:
    """The job's store: an endpoint, a file, or None for a world of one."""
    given = _parse(init_method)
    _check_query(init_method or "", identity)
    if identity.world_size == 1:
        return None
    place = given or _from_environment(identity)
    if isinstance(place, Path):
        return place
    if (port := _launchers_port(place.port)) is not None:
        return Endpoint(place.host, port, by_launcher=True)
    if on_one_machine(identity) and not is_loopback(place.host):
        return Endpoint(LOOPBACK, place.port)
    return place


def on_one_machine(identity: Identity) -> bool:
    return identity.local_world_size == identity.world_size


def await_name(host: str, seconds: float) -> None:
    """In a container the master's own name may resolve only some seconds after it has started."""
    for tries, _ in enumerate(attempts(seconds, longest_pause=0.5)):
        with suppress(UnknownHostError):
            resolve(host)
            return
        if not tries:
            logger.warning("rsdist: the host %r has no address. Waiting up to %g s.", host, seconds)


def listening_host(host: str) -> str:
    """Where a master listens so that everyone who was given `host` reaches it."""
    # Many machines map their own name to loopback, and only the others know its real address.
    if not is_loopback(host) and is_loopback(resolve(host)):
        return EVERY_INTERFACE
    return host


def split_address(text: str) -> tuple[str, int | None]:
    """Reads "host", "host:port", "IPv6" or "[IPv6]:port", with or without "tcp://" before it."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(text.strip())), None
    with suppress(ValueError):
        parts = urlsplit("//" + text.strip().lower().removeprefix("tcp://"))
        if parts.hostname and " " not in parts.hostname:
            return parts.hostname, parts.port
    raise ValueError(f"expected HOST:PORT with a port up to 65535, not {text!r}")


def slurm_master() -> str | None:
    """The first host of SLURM's node list, which looks like "gpu[08-11,20],cpu3"."""
    nodes = None if _under_open_mpi() else variable("SLURM_STEP_NODELIST")
    nodes = nodes or variable("SLURM_JOB_NODELIST")
    return nodes and re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]


def _under_open_mpi() -> bool:
    """It starts an `srun` step on all nodes but its own, so the step's variables differ."""
    return variable(_RANK_MARKS["openmpi"]) is not None


def _parse(init_method: str | None) -> Endpoint | Path | None:
    if not isinstance(init_method, str | None):
        raise TypeError(f"init_method must be a str such as 'env://', not {init_method!r}")
    scheme, separator, rest = (init_method or "env://").strip().partition("://")
    rest = rest.partition("?")[0]
    match scheme.lower():
        case "env":
            return None
        case "file" if rest:
            return Path(unquote(rest))
        case "tcp" if separator:
            host, port = split_address(rest)
            if port:
                return Endpoint(host, port)
    raise ValueError(
        f"init_method must be 'env://', 'tcp://HOST:PORT' or 'file://PATH', not {init_method!r}"
    )


def _check_query(init_method: str, identity: Identity) -> None:
    for name, text in parse_qsl(init_method.strip().partition("?")[2]):
        if name in ("rank", "world_size") and text != str(getattr(identity, name)):
            raise ValueError(f"pass {name}={text} as a keyword, not inside {init_method!r}")


def _from_environment(identity: Identity) -> Endpoint | Path:
    host, port = identity.master_addr, identity.master_port
    if not (host and port) and (coordinator := _jax_coordinator(identity)):
        return coordinator
    by_scheduler = identity.launcher in ("slurm", "pals", "flux", "sagemaker", *_RANK_MARKS)
    if on_one_machine(identity):
        if identity.launcher in ("slurm", *_RANK_MARKS) and port is None:
            return _private_folder() / _job_name(identity)
        host = host or LOOPBACK
    if host is None and by_scheduler:
        host = sagemaker_hosts()[0] if identity.launcher == "sagemaker" else slurm_master()
    if host is None:
        raise ValueError(
            f"MASTER_ADDR is not set, and the job has {identity.world_size} ranks: on every rank, "
            "set it to the host of rank 0 (127.0.0.1 if all are on one machine)"
        )
    if port is None and not by_scheduler:
        raise ValueError(f"MASTER_PORT is not set: set it on every rank, say to {DEFAULT_PORT}")
    return Endpoint(host.strip("[]"), port or default_port())


def _jax_coordinator(identity: Identity) -> Endpoint | None:
    """Rank 0's host, where JAX's coordinator runs or is meant to."""
    if "jax" in sys.modules:
        from rsdist import _jax_private

        _, address, rank, size = _jax_private.joined_world()
        if address and (rank, size) == (identity.rank, identity.world_size):
            return Endpoint(split_address(address)[0], 0)
    address = variable("JAX_COORDINATOR_ADDRESS")
    if identity.launcher == "jax":
        address = address or variable("COORDINATOR_ADDRESS")
    # NetKet's djaxrun sets some of srun's variables, and no step.
    if address and (
        identity.launcher == "jax" or (identity.launcher == "slurm" and slurm_step() is None)
    ):
        host, port = split_address(address)
        return Endpoint(host, port or integer_variable("COORDINATOR_PORT") or DEFAULT_PORT)
    return None


def default_port() -> int:
    """The port of a job on several machines that names none."""
    job, step = integer_variable("SLURM_JOB_ID"), slurm_step() or 0
    if _under_open_mpi():
        step = zlib.crc32(os.getenv("PMIX_NAMESPACE", "").encode())
    # SLURM's jobs share nodes. The range lies below the ports that Linux hands out by itself.
    return DEFAULT_PORT if job is None else 20000 + (job * 101 + step) % 9000


def is_torchruns(host: str | None, port: int | None) -> bool:
    """Whether torchrun's agent serves the store at that address."""
    at_master = port is not None and host == variable("MASTER_ADDR")
    return at_master and not under_rsdist() and _launchers_port(port or 0) is not None


def _launchers_port(port: int) -> int | None:
    """Where the launcher serves the store that it announced on `port`, if it does."""
    if under_rsdist():
        # A script that sets a MASTER_PORT of its own means rank 0 to serve there.
        announced = port == integer_variable("RSDIST_MASTER_PORT")
        return integer_variable("RSDIST_STORE_PORT") if announced else None
    agent = (variable("TORCHELASTIC_USE_AGENT_STORE") or "").lower() == "true"
    return port if agent and port == integer_variable("MASTER_PORT") else None


def _job_name(identity: Identity) -> str:
    """A name that the ranks of this one-machine job share, and no other job has."""
    if identity.launcher == "slurm":
        return f"slurm-{integer_variable('SLURM_JOB_ID')}-{slurm_step()}"
    mark = _RANK_MARKS[str(identity.launcher)]
    # The launcher is the first ancestor that is no rank: a shell or a profiler may come between.
    for ancestor in psutil.Process().parents():
        with suppress(psutil.AccessDenied):
            if mark in ancestor.environ():
                continue
        return f"{socket.gethostname()}-{ancestor.pid}"
    raise ValueError("cannot tell which job this rank belongs to: set MASTER_ADDR and MASTER_PORT")


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"rsdist-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise DistError(f"{folder} is open to other users: remove it, or set MASTER_PORT")
    return folder
