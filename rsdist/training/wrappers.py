"""Refuses the wrappers of Optax and Flax that would break an optimizer which communicates.

An optimizer is not told what wraps it, so these checks read the call stack while it is traced.
"""

import inspect
from collections.abc import Iterator
from types import FrameType


def refuse_deciding_alone(optimizer: str, fix: str) -> None:
    """Refuses a wrapper that skips a step by this rank's own gradient."""
    for name, frame in _callers():
        # MultiSteps has a skip state only if it was given a should_skip_update_fn.
        if name == "apply_if_finite" or (name == "MultiSteps" and frame.f_locals.get("skip_state")):
            raise ValueError(
                f"optax.{name} around {optimizer} lets each rank decide alone whether to skip a "
                f"step, so the ranks' collectives would pair up wrongly. {fix}"
            )


def refuse_changing_state() -> None:
    """Refuses a wrapper that needs the state to keep its structure in an update."""
    for name, _ in _callers():
        if name in ("Optimizer", "MultiSteps", "conditionally_mask", "conditionally_transform"):
            wrapper = "nnx.Optimizer" if name == "Optimizer" else f"optax.{name}"
            raise ValueError(
                "rsdist.optax.sharded was initialised outside the map, so its state is whole, and "
                f"{wrapper} cannot replace it with a shard. Create the state inside the map, as "
                "with jax.pmap(create, axis_name)(params)."
            )


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The frames of Optax and NNX on the stack, each after its outermost function or class."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(("optax.", "flax.nnx.")):
            yield frame.f_code.co_qualname.partition(".")[0], frame
