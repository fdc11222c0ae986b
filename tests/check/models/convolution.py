"""A conv net whose images are split by height, with batch norm, group norm and pooling."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"data": 2, "space": 2}
AXES = ("data", "space")
CHANNELS, GROUPS, CLASSES = 8, 2, 5
LAYOUT = ("NHWC", "HWIO", "NHWC")


def arguments(normal, rng):
    params = {
        "stem": normal(3, 3, 3, CHANNELS, scale=0.3),
        "dilated": normal(3, 3, CHANNELS, CHANNELS, scale=0.15),
        "head": normal(CHANNELS, CLASSES),
    }
    return params, normal(4, 12, 6, 2), rng.integers(CLASSES, size=4)


def with_height(x):
    rows = rsdist.rank("space") * x.shape[1] + jnp.arange(x.shape[1])
    heights = (rows / (rsdist.size("space") * x.shape[1])).astype(x.dtype)
    channel = jnp.broadcast_to(heights[:, None, None], (*x.shape[:3], 1))
    return jnp.concatenate([x, channel], -1)


def conv(x, kernel, dilation=1):
    x = rsdist.halo_exchange(x, "space", axis=1, width=dilation, wrap=False)
    padding = (0, 0), (dilation, dilation)
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, None, (dilation,) * 2, LAYOUT)


def average(x, dims, axes):
    return rsdist.all_reduce(x.mean(dims, keepdims=True), axes, op="mean")


def batch_norm(x):
    mean = average(x, (0, 1, 2), AXES)
    variance = average((x - mean) ** 2, (0, 1, 2), AXES)
    count = x.size // CHANNELS * rsdist.size(AXES)
    unbiased = variance * (count / (count - 1))
    return (x - mean) * lax.rsqrt(variance + 1e-5), (mean, unbiased)


def group_norm(x):
    groups = x.reshape(*x.shape[:3], GROUPS, -1)
    centred = groups - average(groups, (1, 2, 4), "space")
    spread = average(centred**2, (1, 2, 4), "space")
    return (centred * lax.rsqrt(spread + 1e-5)).reshape(x.shape)


def loss_fn(params, images, labels):
    x, statistics = batch_norm(conv(with_height(images), params["stem"]))
    x = jax.nn.silu(x)
    x = x.reshape(len(x), -1, 2, x.shape[2] // 2, 2, CHANNELS).mean((2, 4))
    x = x + jax.nn.silu(group_norm(conv(x, params["dilated"], dilation=2)))
    peaks = rsdist.all_reduce(x.max((1, 2)), "space", op="max")
    features = peaks + average(x, (1, 2), "space")[:, 0, 0]
    scores = jax.nn.log_softmax((features @ params["head"]).astype("float32"))
    loss = -jnp.take_along_axis(scores, labels[:, None], 1).mean()
    decay = 0.01 * (params["head"].astype("float32") ** 2).sum()
    return rsdist.all_reduce(loss, "data", op="mean") + decay, statistics


def step(params, images, labels):
    (loss, statistics), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, images, labels)
    return loss, statistics, grads


def build(mesh):
    specs = {"in_specs": (P(), P(*AXES), P("data")), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs))
