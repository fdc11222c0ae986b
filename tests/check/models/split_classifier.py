"""A gated classifier whose hidden units and classes are split, with Megatron's two operators."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"batch": 2, "model": 4}
COLUMNS = P(None, "model")
SPECS = {"gate": COLUMNS, "up": COLUMNS, "down": P("model"), "bias": P(), "classes": COLUMNS}
CLASSES = 18  # The table is padded to 20 columns.


def arguments(normal, rng):
    shapes = {"gate": (7, 12), "up": (7, 12), "down": (12, 7), "bias": (7,), "classes": (7, 20)}
    params = {name: normal(*shape, scale=0.4) for name, shape in shapes.items()}
    return params, normal(16, 7), rng.integers(0, CLASSES, 16).astype("int32")


@jax.custom_vjp
def fan_out(x):
    return x


@jax.custom_vjp
def join(x):
    return lax.psum(x, "model")


fan_out.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "model"),))
join.defvjp(lambda x: (lax.psum(x, "model"), None), lambda _, g: (g,))


def block(params, x):
    hidden = jax.nn.silu(x @ params["gate"]) * (x @ params["up"])
    width = hidden.shape[1] * lax.axis_size("model")
    power = fan_out(join((hidden**2).sum(1, keepdims=True)))
    hidden = hidden * lax.rsqrt(power / width + 1e-3)
    return x + join(hidden @ params["down"]) + params["bias"]


def cross_entropy(logits, labels):
    own = logits.shape[1]
    ids = lax.axis_index("model") * own + jnp.arange(own)
    is_class = ids < CLASSES
    logits = jnp.where(is_class, logits, -1e9)
    peak = lax.pmax(lax.stop_gradient(logits).max(1, keepdims=True), "model")
    shifted = logits - peak
    log_total = jnp.log(join(jnp.exp(shifted).sum(1)))
    picked = join(jnp.where(ids == labels[:, None], shifted, 0).sum(1))
    average = join(jnp.where(is_class, shifted, 0).sum(1)) / CLASSES
    return (log_total - 0.9 * picked - 0.1 * average).mean()


def loss_fn(params, x, labels):
    features = block(params, x)
    logits = fan_out(features) @ params["classes"]
    return cross_entropy(logits.astype("float32"), labels)


def step(params, x, labels):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, labels)
    grads = lax.pmean(grads, "batch")
    return lax.pmean(loss, "batch"), grads


def build(mesh):
    specs = {"in_specs": (SPECS, P("batch"), P("batch")), "out_specs": (P(), SPECS)}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
