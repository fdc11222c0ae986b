"""Lets `breakpoint()` read the launcher's input on a rank whose own input is empty."""

import os
import sys

_DESCRIPTOR = "RSDIST_INPUT_DESCRIPTOR"


def variables(descriptor: int) -> dict[str, str]:
    """The environment of a rank that inherits the launcher's input as `descriptor`."""
    return {"PYTHONBREAKPOINT": f"{__name__}.set_trace", _DESCRIPTOR: str(descriptor)}


def set_trace(header: str = "") -> None:
    import pdb

    if descriptor := os.environ.pop(_DESCRIPTOR, None):
        os.dup2(int(descriptor), 0)
    debugger = pdb.Pdb()
    if header:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))
