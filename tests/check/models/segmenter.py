"""A data-parallel segmentation step, with synchronised batch norm and a Dice loss."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 4}
CLASSES, IGNORE, KEEP, MAX_NORM = 3, 255, 0.8, 0.1


def arguments(normal, rng):
    params = {"stem": normal(3, 3, 2, 7, scale=0.4), "gain": 1 + normal(7, scale=0.2)}
    params["head"] = normal(7, CLASSES, scale=0.6)
    state = {"mean": normal(7, scale=0.1), "var": 1 + normal(7, scale=0.1)}
    images = normal(12, 5, 6, 2) + normal(12, 1, 1, 2)
    labels = rng.normal(size=(12, 5, 6, CLASSES)) + rng.normal(size=(12, 1, 1, CLASSES)) * 2
    labels = labels.argmax(-1).astype("int32")
    labels[rng.random(labels.shape) < rng.random((12, 1, 1))] = IGNORE
    return params, state, images, labels


def batch_norm(x):
    x = x.astype("float32")
    mean = lax.pmean(x.mean((0, 1, 2)), "data")
    centred = x - mean
    var = lax.pmean(jnp.square(centred).mean((0, 1, 2)), "data")
    return centred * lax.rsqrt(var + 1e-5), {"mean": mean, "var": var}


def drop_channels(x):
    samples = lax.axis_index("data") * len(x) + jnp.arange(len(x))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(3), samples)
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, KEEP, (1, 1, x.shape[-1])))(keys)
    return jnp.where(kept, x / KEEP, 0)


def dice_loss(probs, truth):
    overlap = lax.psum((probs * truth).sum((0, 1, 2)), "data")
    area = (probs + truth).sum((0, 1, 2))
    area = lax.psum(area, "data") + 5.0
    return 1 - ((2 * overlap + 5.0) / area).mean()


def loss_fn(params, images, labels):
    layout = "NHWC", "HWIO", "NHWC"
    x = lax.conv_general_dilated(images, params["stem"], (1, 1), "SAME", dimension_numbers=layout)
    x, moments = batch_norm(x)
    x = drop_channels(jax.nn.silu(x.astype(images.dtype) * params["gain"]))
    log_probs = jax.nn.log_softmax((x @ params["head"]).astype("float32"))
    truth = jax.nn.one_hot(labels, CLASSES)
    counts = lax.psum(truth.sum((0, 1, 2)), "data")
    weights = truth / jnp.log(1.02 + counts / counts.sum())
    total = -(weights * log_probs).sum()
    entropy = lax.psum(total, "data") / lax.psum(weights.sum(), "data")
    probs = jnp.exp(log_probs) * (labels != IGNORE)[..., None]
    return entropy + dice_loss(probs, truth), moments


def clip(grads):
    norm = jnp.sqrt(sum(jnp.square(g.astype("float32")).sum() for g in jax.tree.leaves(grads)))
    factor = jnp.minimum(1, MAX_NORM / norm)
    return jax.tree.map(lambda g: (g * factor).astype(g.dtype), grads)


def step(params, state, images, labels):
    (loss, moments), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, images, labels)
    grads = lax.pmean(grads, "data")
    clipped = clip(grads)
    rate = 0.05 * len(images) * lax.axis_size("data")
    updates = jax.tree.map(lambda g: -rate * g, clipped)
    state = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new.astype(old.dtype), state, moments)
    return loss, grads, updates, state


def build(mesh):
    specs = P(), P(), P("data"), P("data")
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))
