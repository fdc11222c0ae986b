"""Self-supervised clustering as in SwAV, with split prototypes. `check_vma` is on."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "model": 2}
BATCH, PROTOTYPES, BOTH = 12, 10, ("data", "model")
SPECS = {"encode": P(), "gain": P(), "project": P(), "prototypes": P("model")}


def arguments(normal, rng):
    params = {
        "encode": normal(7, 16, scale=0.4),
        "gain": normal(16),
        "project": normal(16, 6, scale=0.3),
        "prototypes": normal(PROTOTYPES, 6),
    }
    return params, normal(16, scale=0.3) ** 2, normal(2, BATCH, 7)


def unit(x):
    return x * lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-6)


def batch_norm(h):
    count = h.shape[0] * h.shape[1] * lax.axis_size("data")
    mean = lax.psum(h.sum((0, 1)), "data") / count
    variance = lax.psum(((h - mean) ** 2).sum((0, 1)), "data") / count
    unbiased = variance * count / (count - 1)
    return (h - mean) * lax.rsqrt(variance + 1e-5), unbiased


def sinkhorn(scores):
    """Soft assignments that give each prototype an equal share of the batch."""
    top = lax.pmax(scores.max(), BOTH)
    codes = jnp.exp((scores - top) / 0.25)

    def balance(codes, _):
        of_prototype = lax.psum(codes.sum(1, keepdims=True), "data")
        codes = codes / (of_prototype * PROTOTYPES)
        of_sample = lax.psum(codes.sum(2, keepdims=True), "model")
        return codes / (of_sample * BATCH), None

    codes, _ = lax.scan(balance, codes, length=3)
    return codes * BATCH


def log_softmax(logits):
    peak = lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")
    shifted = logits - peak
    total = lax.psum(jnp.exp(shifted).sum(-1, keepdims=True), "model")
    return shifted - jnp.log(total)


def loss_fn(params, views):
    h, variance = batch_norm(views @ params["encode"])
    z = unit(jax.nn.gelu(h * params["gain"]) @ params["project"])
    scores = (z @ unit(params["prototypes"]).T).astype("float32")
    codes = sinkhorn(lax.stop_gradient(scores))
    log_chances = log_softmax(scores / 0.2)
    swapped = -lax.psum((codes[::-1] * log_chances).sum(-1), "model")
    usage = lax.pmean(jnp.exp(log_chances).mean((0, 1)), "data")
    entropy = -lax.psum((usage * jnp.log(usage)).sum(), "model")
    return lax.pmean(swapped.mean() - entropy, "data"), variance


def step(params, running, views):
    (loss, variance), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, views)
    running = 0.5 * running + 0.5 * variance
    return loss, grads, running


def build(mesh):
    specs = {"in_specs": (SPECS, P(), P(None, "data")), "out_specs": (P(), SPECS, P())}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs))
