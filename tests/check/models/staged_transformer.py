"""A pipelined encoder of padded sentences, with layer drop and a penalty on its activations."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "stage": 4}
SPECS = {"embed": P(), "head": P(), "layers": P("stage")}


def arguments(normal, rng):
    shapes = {"qkv": (10, 30), "up": (10, 14), "down": (14, 10)}
    layers = {name: normal(8, *shape, scale=0.3) for name, shape in shapes.items()}
    params = {"embed": normal(13, 10), "head": normal(10, 3, scale=0.5), "layers": layers}
    tokens, lengths = rng.integers(0, 13, (5, 4, 6)), rng.integers(2, 7, (5, 4))
    return params, tokens, lengths, rng.integers(0, 3, (5, 4))


def run_stage(x, layers, lengths, key):
    count = len(layers["up"])
    depths = lax.axis_index("stage") * count + jnp.arange(count)
    is_real = jnp.arange(x.shape[1]) < lengths[:, None, None]

    def layer(x, own):
        w, depth = own
        q, k, v = jnp.split(jax.nn.standardize(x) @ w["qkv"], 3, -1)
        mixed = jax.nn.softmax(jnp.where(is_real, q @ k.mT / q.shape[-1] ** 0.5, -1e9)) @ v
        hidden = jax.nn.gelu(jax.nn.standardize(x + mixed) @ w["up"])
        is_kept = jax.random.bernoulli(jax.random.fold_in(key, depth), 0.8)
        return x + is_kept * (mixed + hidden @ w["down"]) / 2, hidden.astype("float32") ** 2

    x, energies = lax.scan(layer, x, (layers, depths))
    return x, energies.mean((1, 2, 3)).sum()


def loss_fn(params, tokens, lengths, labels):
    stage, stages, microbatches = lax.axis_index("stage"), lax.axis_size("stage"), len(tokens)
    embedded = params["embed"][tokens]

    def tick(arrived, time):
        index = jnp.clip(time - stage, 0, microbatches - 1)
        is_busy = (time >= stage) & (time < stage + microbatches)
        x = jnp.where(stage == 0, embedded[index], arrived)
        key = jax.random.fold_in(jax.random.key(3), index)
        y, energy = run_stage(x, params["layers"], lengths[index], key)
        energy = jnp.where(is_busy, energy, 0)
        sent = lax.ppermute(y, "stage", [(i, (i + 1) % stages) for i in range(stages)])
        return sent, (y[:, 0], energy)

    empty = lax.pcast(jnp.zeros_like(embedded[0]), "stage", to="varying")
    _, (pooled, energies) = lax.scan(tick, empty, jnp.arange(microbatches + stages - 1))
    finished = pooled[-microbatches:]
    logits = (jax.nn.standardize(finished) @ params["head"]).astype("float32")
    entropy = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()
    entropy = lax.psum(jnp.where(stage == stages - 1, entropy, 0), "stage")
    penalty = lax.psum(energies.sum(), "stage") / microbatches
    return lax.pmean(entropy + 0.1 * penalty, "data")


def step(params, *batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
    return loss, grads


def build(mesh):
    in_specs = (SPECS, *[P(None, "data")] * 3)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=(P(), SPECS)))
