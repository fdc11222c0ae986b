"""Prefills a KV cache: chunks of one prompt pass down an unrolled pipeline as tagged packets."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"stage": 3, "tensor": 2}
LAYERS = {"qkv": P("stage", None, "tensor"), "out": P("stage", "tensor"), "bias": P("stage")}
SPECS = {"embed": P(), "layers": LAYERS, "head": P(None, "tensor")}
CHUNK, WINDOW = 5, 3


def arguments(normal, rng):
    layers = {"qkv": normal(9, 3, 4, 10, 6, scale=0.3), "out": normal(9, 4, 6, 10, scale=0.15)}
    layers["bias"] = normal(9, 10, scale=0.2)
    params = {"embed": normal(14, 10, scale=0.3), "layers": layers}
    return params | {"head": normal(10, 14, scale=0.4)}, rng.integers(0, 14, 20)


def normalize(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-3)


def run_stage(layers, cache, x, start):
    depth, _, heads, length, width = cache.shape
    numbers = rsdist.rank("stage") * depth + jnp.arange(depth)
    head_ids = rsdist.rank("tensor") * heads + jnp.arange(heads)
    slopes = 2.0 ** (-4 * (head_ids + 1) / (heads * rsdist.size("tensor")))
    distance = (start + jnp.arange(CHUNK))[:, None] - jnp.arange(length)

    def layer(x, own):
        weights, kv, number = own
        qkv = jnp.einsum("td,chde->chte", normalize(x), weights["qkv"])
        kv = lax.dynamic_update_slice_in_dim(kv, qkv[1:], start, 2)
        scores = qkv[0] @ kv[0].mT / width**0.5 - slopes[:, None, None] * distance
        is_seen = (distance >= 0) & ((number % 2 == 0) | (distance < WINDOW))
        mixed = jax.nn.softmax(jnp.where(is_seen, scores, -1e9)).astype(x.dtype) @ kv[1]
        part = jnp.einsum("hte,hed->td", mixed, weights["out"])
        return x + rsdist.all_reduce(part, "tensor") + weights["bias"], kv

    return lax.scan(layer, x, (layers, cache, numbers))


def prefill(params, prompt):
    stage, last = rsdist.rank("stage"), rsdist.size("stage") - 1
    depth, _, heads, features, width = params["layers"]["qkv"].shape
    chunks = params["embed"][prompt].reshape(-1, CHUNK, features) * features**0.5
    cache = jnp.zeros((depth, 2, heads, len(prompt), width), chunks.dtype)
    packet = jnp.zeros_like(chunks[0]), jnp.int32(0), jnp.bool_(False)
    outputs = []
    for tick in range(len(chunks) + last):
        if tick < len(chunks):
            fresh = chunks[tick], tick * CHUNK, True
            packet = [jnp.where(stage == 0, a, b) for a, b in zip(fresh, packet, strict=True)]
        x, start, is_live = packet
        x, written = run_stage(params["layers"], cache, x, start)
        cache = jnp.where(is_live, written, cache)
        outputs.append(x)
        packet = rsdist.shift((x, start, is_live), "stage", wrap=False)
    hidden = jnp.concatenate(outputs[last:])
    hidden = rsdist.broadcast(hidden, "stage", root=last)
    logits = (normalize(hidden) @ params["head"]).astype("float32")
    peak = rsdist.all_reduce(logits.max(-1, keepdims=True), "tensor", op="max")
    mass = rsdist.all_reduce(jnp.exp(logits - peak).sum(-1, keepdims=True), "tensor")
    return logits - peak - jnp.log(mass), cache


def build(mesh):
    specs = {"in_specs": (SPECS, P()), "out_specs": (P(None, "tensor"), P("stage", None, "tensor"))}
    return jax.jit(jax.shard_map(prefill, mesh=mesh, check_vma=False, **specs))
