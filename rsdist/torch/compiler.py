"""Keeps `torch.compile` from tracing into rsdist."""

import inspect
from typing import Any

from torch._C._dynamo import eval_frame


def exclude(*owners: Any) -> None:
    """Makes the functions of these classes and modules, and all that they call, run as they are.

    This is what `torch.compiler.disable` does. That would import Dynamo, which takes seconds, and
    add to every call about as much time as a small collective takes.
    """
    skip = eval_frame._FrameAction.SKIP
    for owner in owners:
        for function in vars(owner).values():
            if inspect.isfunction(function) and function.__module__.startswith("rsdist."):
                function._torchdynamo_disable = True  # type: ignore[attr-defined]
                strategy = eval_frame._FrameExecStrategy(skip, skip)
                eval_frame.set_code_exec_strategy(function.__code__, strategy)
