"""Plants faults in the right models, and scores `rsdist.check` on them.

    python -m tests.check.planting tests.check.faults [--dtype bfloat16] [--only WORD] [--verbose]

The module's `FAULTS` is a list of `Fault`.
"""

import argparse
import dataclasses
import importlib
import inspect
import linecache
import types

from rsdist import CheckError, check
from tests.check import models

MARK = "# wrong"


@dataclasses.dataclass
class Fault:
    """`edits` maps pieces of a model's source, each of which occurs once, to what replaces them.

    `# wrong` ends the line that should be named: the one at which the ranks part from one device
    for good. An edit may add only that mark. Each of `mends` is an edit of one other line of the
    faulty source, as small as the fault, that makes the model right again.
    """

    name: str
    model: str
    edits: dict[str, str]
    mends: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def on_one_line(cls, name, model, old, new, mends=()):
        """Replaces a piece of a line, and marks that line."""
        (line,) = [x for x in inspect.getsource(models.load(model)).splitlines() if old in x]
        return cls(name, model, {line: f"{line.replace(old, new)}  {MARK}"}, dict(mends))

    def plant(self, *mend):
        """The faulty model, perhaps with one of its `mends`, and its marked lines."""
        source = inspect.getsource(models.load(self.model))
        for old, new in [*self.edits.items(), *mend]:
            assert source.count(old) == 1, f"{self.name}: {old!r} occurs {source.count(old)} times"
            source = source.replace(old, new)
        filename, lines = f"{self.model}_{self.name.replace(' ', '_')}.py", source.splitlines(True)
        linecache.cache[filename] = 0, None, lines, filename
        module = types.ModuleType(self.model)
        exec(compile(source, filename, "exec"), vars(module))
        marked = [number for number, line in enumerate(lines, 1) if MARK in line]
        assert marked, f"{self.name}: no line is marked"
        return module, marked

    def run(self, dtype="float32"):
        """The error, or None if the fault passed; and whether it names a marked line."""
        model, marked = self.plant()
        try:
            check(model.build, *models.arguments(model, dtype), mesh=model.MESH)
        except CheckError as error:
            is_in_model = error.filename == model.build.__code__.co_filename
            return error, is_in_model and error.lineno in marked
        return None, False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", default="", help="a part of a fault's or a model's name")
    parser.add_argument("--verbose", action="store_true", help="print every message")
    args = parser.parse_args()
    faults = importlib.import_module(args.module).FAULTS
    faults = [fault for fault in faults if args.only in f"{fault.model} {fault.name}"]
    caught = named = 0
    for fault in faults:
        error, is_named = fault.run(args.dtype)
        caught, named = caught + bool(error), named + is_named
        verdict = "line named" if is_named else "caught" if error else "MISSED"
        print(f"{verdict:<10}  {fault.model}: {fault.name}", flush=True)
        if error and (args.verbose or not is_named):
            print(*(f"    {line}" for line in str(error).splitlines()), sep="\n")
    print(f"Of {len(faults)} faults, {caught} were caught, and the line was named for {named}.")


if __name__ == "__main__":
    main()
