"""Random ways to train on a mesh. Each equals one device, or names a leaf and a fix."""

import dataclasses
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import rsdist
import rsdist.optax
from tests.training.maps import grid, place, quick_jit
from tests.training.model import normal

TENSOR_SPECS = {"up": P(None, "model"), "inner": P("model"), "down": P("model"), "out": P()}
QUICK = (0, 2, 3, 7, 11)  # each strategy, and each kind of axis
MAX_NORM, PLAIN = 0.3, optax.sgd(optax.linear_schedule(0.5, 0.1, 2), momentum=0.9)


@dataclasses.dataclass
class Case:
    """One draw. The kind of model axis and the strategy go round, so that few cases cover them."""

    seed: int

    def __post_init__(self):
        draw = random.Random(self.seed)
        self.kind = ["manual", "auto", "explicit"][self.seed % 3]
        self.strategy = ["zero", "fsdp", "whole", "jit"][self.seed // 3 % 4]
        self.shape = draw.choice([(2, 2), (2, 2), (4, 2), (3, 2), (2, 4), (4, 1), (1, 2)])
        self.check_vma, self.weighted, self.told = (draw.random() < 0.6 for _ in range(3))
        self.tensor = draw.random() < 0.8
        self.microbatches = draw.choice([1, 2])
        self.dtype = draw.choice(["float32"] * 3 + ["bfloat16"])
        self.wire = (
            None
            if self.strategy == "jit"
            else draw.choice([None, None, None, "float16", "bfloat16"])
        )
        self.min_bytes = draw.choice([0, 100])
        width, hidden = draw.choice([5, 12]), draw.choice([4, 24])
        shapes = {"up": (width, hidden), "inner": (hidden,), "down": (hidden, 6), "out": (6,)}
        self.params = {k: (0.4 * normal(len(k), *s)).astype(self.dtype) for k, s in shapes.items()}
        self.x, self.mask = normal(self.seed, 24, width), normal(self.seed + 1, 24) > -0.3
        self.mask[:6] = False  # some ranks and microbatches have nothing to count

    def loss(self, params, batch, down=jnp.dot):
        (x, mask), params = batch, jax.tree.map(lambda leaf: leaf.astype(jnp.float32), params)
        y = down(jnp.tanh(x @ params["up"] + params["inner"]), params["down"]) + params["out"]
        errors = ((y - x[:, :1]) ** 2).mean(1)
        return ((errors * mask).sum(), mask.sum()) if self.weighted else errors.mean()

    def on_one_device(self):
        def loss(params, batch):
            value = self.loss(params, batch)
            return value[0] / value[1] if self.weighted else value

        optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), PLAIN)
        step = two_steps(jax.value_and_grad(loss), optimizer)
        return quick_jit(step)(jax.tree.map(np.float32, self.params), (self.x, self.mask))

    def specs(self):
        specs = TENSOR_SPECS if self.tensor else dict.fromkeys(TENSOR_SPECS, P())
        if self.strategy == "fsdp" or (self.strategy, self.kind) == ("jit", "auto"):
            options = {"specs": specs, "min_bytes": self.min_bytes}
            specs = rsdist.shard_specs(self.params, grid(*self.shape), "data", **options)
        if self.kind == "explicit":  # JAX takes manual axes before explicit ones.
            swap = {("model", "data"): ("data", "model")}
            specs = {name: P(*(swap.get(e, e) for e in spec)) for name, spec in specs.items()}
        return specs

    def on_the_mesh(self):
        mesh, specs = grid(*self.shape, self.kind), self.specs()
        params = place(self.params, mesh, specs)
        step = self.under_jit(specs) if self.strategy == "jit" else self.in_a_map(specs)
        batch = rsdist.shard_batch(self.x, self.mask, mesh=mesh)
        with jax.set_mesh(mesh):
            return quick_jit(step)(params, batch)

    def under_jit(self, specs):
        def down(a, b):
            return jnp.dot(a, b, out_sharding=P("data") if self.kind == "explicit" else None)

        gradient = rsdist.value_and_grad(self.loss, None, False, self.weighted, self.microbatches)
        clip = rsdist.optax.clip_by_global_norm(MAX_NORM, None, sharded=specs)
        return two_steps(lambda *args: gradient(*args, down), optax.chain(clip, PLAIN))

    def in_a_map(self, specs):
        manual, zero = self.kind == "manual", self.strategy == "zero"

        def down(a, b):
            y = jnp.dot(a, b, out_sharding=P() if self.kind == "explicit" else None)
            return rsdist.all_reduce(y, "model") if manual and self.tensor else y

        def loss(params, batch):
            return self.loss(rsdist.unshard(params, specs, "data"), batch, down)

        axes = ("data", "model") if manual and self.told and not zero else "data"
        options = {"sharded": specs, "reduce": not zero, "wire_dtype": None if zero else self.wire}
        gradient = rsdist.value_and_grad(
            loss, axes, False, self.weighted, self.microbatches, **options
        )
        if zero:
            options = {"wire_dtype": self.wire, "specs": specs if self.told else None}
            optimizer = rsdist.optax.sharded(
                PLAIN, "data", MAX_NORM, skip_nonfinite=True, **options
            )
        else:
            clip = rsdist.optax.clip_by_global_norm(MAX_NORM, "data", sharded=specs)
            optimizer = optax.chain(clip, PLAIN)
        own = specs if manual else {name: only_data(spec) for name, spec in specs.items()}
        return jax.shard_map(
            two_steps(gradient, optimizer),
            in_specs=(own, P("data")),
            out_specs=(own, P()),
            axis_names={"data", "model"} if manual else {"data"},
            check_vma=self.check_vma,
        )

    def must_be_refused(self):
        """Without check_vma, rsdist has to be told about a manual model axis."""
        if self.kind != "manual" or self.check_vma or self.shape[1] == 1 or self.strategy == "jit":
            return False
        if self.strategy == "zero":
            return self.tensor or not self.told
        return self.tensor and not self.told


def only_data(spec):
    return P(*("data" if "data" in (entry or ()) else None for entry in spec))


def two_steps(gradient, optimizer):
    def run(params, batch):
        def step(carry, _):
            params, state = carry
            loss, grads = gradient(params, batch)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), loss

        (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), length=2)
        return params, losses

    return run


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed not in QUICK)) for seed in range(96)],
)
def test_it_equals_one_device_or_is_refused(seed):
    case = Case(seed)
    if case.must_be_refused():
        with pytest.raises(
            (ValueError, UserWarning), match=re.compile(r"(params|grads)\['.*check_vma on", re.S)
        ):
            case.on_the_mesh()
        return
    got, expected = rsdist.to_host((case.on_the_mesh(), case.on_one_device()))
    assert {leaf.dtype.name for leaf in got[0].values()} == {case.dtype}
    tolerance = 1e-2 if "bfloat16" in (case.dtype, case.wire) else 3e-4 if case.wire else 3e-6
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(ours.astype(np.float32), theirs, tolerance, tolerance)
