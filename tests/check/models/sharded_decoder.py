"""A decoder whose weights are sharded within each replica, trained by LARS with clipping."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"replica": 2, "shard": 4}
BATCH = ("replica", "shard")
SPECS = {"embed": P(None, "shard"), "layers": P(None, None, "shard"), "gain": P()}


def arguments(normal, rng):
    shapes = {"qkv": (12, 24), "out": (8, 12), "up": (12, 20), "down": (20, 12)}
    layers = {name: normal(2, *shape, scale=0.3) for name, shape in shapes.items()}
    params = {"embed": normal(19, 12, scale=0.4), "layers": layers, "gain": 1 + normal(12) / 4}
    return params, rng.integers(0, 19, (16, 7)), rng.integers(1, 7, 16)


@jax.custom_vjp
def gather(shard):
    return lax.all_gather(shard, "shard", axis=1, tiled=True)


def scatter(_, grad):
    summed = lax.psum_scatter(grad.astype("float32"), "shard", scatter_dimension=1, tiled=True)
    return (summed.astype(grad.dtype),)


gather.defvjp(lambda shard: (gather(shard), None), scatter)


def layer(x, shards):
    w = jax.tree.map(gather, shards)
    q, k, v = jnp.split((jax.nn.standardize(x) @ w["qkv"]).reshape(*x.shape[:2], 6, 4), 3, 2)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*x.shape[:2], 8) @ w["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], None


def loss_fn(params, tokens, lengths):
    table = gather(params["embed"])
    x = table[tokens[:, :-1]] * table.shape[1] ** 0.5
    x, _ = lax.scan(jax.checkpoint(layer), x, params["layers"])
    logits = ((jax.nn.standardize(x) * params["gain"]) @ table.T).astype("float32")
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1)[..., 0]
    is_real = jnp.arange(losses.shape[1]) < lengths[:, None]
    count = lax.psum(is_real.sum(), BATCH)
    return (losses * is_real).sum() / count


def squares(tree):
    return sum((leaf.astype("float32") ** 2).sum() for leaf in jax.tree.leaves(tree))


def lars(weight, grad):
    weight_norm = jnp.sqrt(lax.psum(squares(weight), "shard"))
    grad_norm = jnp.sqrt(lax.psum(squares(grad), "shard"))
    return weight - (0.2 * weight_norm / (grad_norm + 0.1) * grad).astype(weight.dtype)


def step(params, tokens, lengths):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens, lengths)
    loss = lax.psum(loss, BATCH)
    gain = lax.psum(grads.pop("gain"), BATCH)
    grads = lax.psum(grads, "replica")
    norm = jnp.sqrt(lax.psum(squares(grads), "shard") + squares(gain))
    gain, grads = jax.tree.map(lambda g: g / jnp.maximum(norm, 1).astype(g.dtype), (gain, grads))
    updated = {name: jax.tree.map(lars, params[name], grads[name]) for name in grads}
    return loss, norm, {**grads, "gain": gain}, {**updated, "gain": params["gain"] - 0.2 * gain}


def build(mesh):
    specs = {"in_specs": (SPECS, P(BATCH), P(BATCH)), "out_specs": (P(), P(), SPECS, SPECS)}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
