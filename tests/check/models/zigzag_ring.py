"""Causal ring attention over zigzag shards, with a backward ring that recomputes the scores."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

MESH = {"ring": 4}


def arguments(normal, rng):
    params = {"qkv": normal(3, 10, 7, scale=0.4), "out": normal(7, 5, scale=0.6)}
    return params, normal(2, 24, 10), normal(2, 24, 5, scale=0.5)


def send(x):
    n = lax.axis_size("ring")
    return lax.ppermute(x, "ring", [(i, (i + 1) % n) for i in range(n)])


def places(rank, length):
    half, mirror = length // 2, 2 * lax.axis_size("ring") - 1 - rank
    return jnp.concatenate([rank * half + jnp.arange(half), mirror * half + jnp.arange(half)])


def masked_scores(q, k, hop):
    rank, length = lax.axis_index("ring"), q.shape[1]
    owner = (rank - hop) % lax.axis_size("ring")
    visible = places(rank, length)[:, None] >= places(owner, length)
    return jnp.where(visible, q @ k.mT, -1e9)


def forward(q, k, v):
    def step(carry, hop):
        out, lse, keys, values = carry
        scores = masked_scores(q, keys, hop)
        block_lse = jax.nn.logsumexp(scores, -1, keepdims=True)
        share = jax.nn.sigmoid(block_lse - lse)
        out = out + share * (jax.nn.softmax(scores) @ values - out)
        lse = jnp.logaddexp(lse, block_lse)
        return (out, lse, send(keys), send(values)), None

    start = jnp.zeros_like(q), jnp.full_like(q[..., :1], -1e9), k, v
    (out, lse, _, _), _ = lax.scan(step, start, jnp.arange(lax.axis_size("ring")))
    return out, (q, k, v, out, lse)


def backward(saved, grad):
    q, k, v, out, lse = saved
    delta = (grad * out).sum(-1, keepdims=True)
    dq, dk, dv = jnp.zeros_like(q), jnp.zeros_like(k), jnp.zeros_like(v)
    for hop in range(lax.axis_size("ring")):
        p = jnp.exp(masked_scores(q, k, hop) - lse)
        ds = p * (grad @ v.mT - delta)
        dq, dk, dv = dq + ds @ k, dk + ds.mT @ q, dv + p.mT @ grad
        k, v, dk, dv = send((k, v, dk, dv))
    return dq, dk, dv


ring_attention = jax.custom_vjp(lambda q, k, v: forward(q, k, v)[0])
ring_attention.defvjp(forward, backward)


def shard_loss(params, x, targets):
    q, k, v = jnp.einsum("bsm,cmd->cbsd", x, params["qkv"]).astype("float32")
    mixed = ring_attention(q * q.shape[-1] ** -0.5, k, v)
    errors = mixed.astype(x.dtype) @ params["out"] - targets
    return lax.pmean(jnp.mean(errors.astype("float32") ** 2), "ring")


def build(mesh):
    n, specs = mesh.shape["ring"], (P(), P(None, "ring"), P(None, "ring"))
    mapped = jax.shard_map(shard_loss, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    chunks = np.array([(i, 2 * n - 1 - i) for i in range(n)]).ravel()

    def loss_fn(params, x, targets):
        order = np.arange(x.shape[1]).reshape(2 * n, -1)[chunks].ravel()
        return mapped(params, x[:, order], targets[:, order])

    return jax.jit(jax.value_and_grad(loss_fn))
