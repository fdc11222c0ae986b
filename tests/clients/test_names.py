"""Each public name of torch.distributed, and of its classes, is in rsdist or listed as lacking."""

import enum
import inspect
import re
import types

import pytest

import rsdist.compat as dist
from tests.processes import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::FutureWarning")]

PAGE = (ROOT / "docs/differences.md").read_text().partition("## What rsdist lacks")[2]


def listed(owner):
    """The names in code font in the rows whose first cell names `owner`."""
    rows = [line.split("|", 2)[1:] for line in PAGE.splitlines() if line.startswith("|")]
    cells = [rest for first, rest in rows if f"`{owner}`" in first]
    return set(re.findall(r"`(\w+)", " ".join(cells)))


def public(thing):
    aliases = thing.__members__ if isinstance(thing, enum.EnumType) else ()
    return {name for name in dir(thing) if not name.startswith("_")} | set(aliases)


def test_the_modules_names_and_their_arguments():
    import torch.distributed as theirs

    names = {n for n in public(theirs) if not isinstance(getattr(theirs, n), types.ModuleType)}
    assert len(names) > 100
    assert names - public(dist) - listed("torch.distributed") == set()
    for name in names & public(dist):
        if inspect.isfunction(function := getattr(theirs, name)):
            wanted = [each for each in inspect.signature(function).parameters if each[0] != "_"]
            assert list(inspect.signature(getattr(dist, name)).parameters) == wanted, name


def test_the_members_of_each_class(tmp_path):
    import torch

    dist.init_process_group("shm")
    store = dist.HashStore()
    try:
        with dist.TCPStore("127.0.0.1", 0, is_master=True) as tcp:
            instances = {
                "ProcessGroup": dist.group.WORLD,
                "ProcessGroupGloo": dist.ProcessGroupGloo(store, 0, 1),
                "FileStore": dist.FileStore(str(tmp_path / "store")),
                "PrefixStore": dist.PrefixStore("prefix", store),
                "TCPStore": tcp,
                "DistributedDataParallel": dist.DistributedDataParallel(torch.nn.Linear(1, 1)),
            }
            owners = (torch.distributed, torch.nn.parallel, torch.utils.data)
            classes = {n: getattr(o, n) for o in owners for n in public(dist) if hasattr(o, n)}
            missing = {
                name: public(theirs)
                - public(instances.get(name, getattr(dist, name)))
                - listed(name)
                for name, theirs in classes.items()
                if inspect.isclass(theirs)
            }
        instances["FileStore"].close(), instances["ProcessGroupGloo"].shutdown()
        assert len(missing) > 15 and {name: gap for name, gap in missing.items() if gap} == {}
        for_jax = public(dist.DistributedDataParallel({"w": 1.0})) | public(torch.nn.Module)
        assert public(classes["DistributedDataParallel"]) - for_jax <= listed(
            "DistributedDataParallel"
        )
    finally:
        dist.destroy_process_group()
