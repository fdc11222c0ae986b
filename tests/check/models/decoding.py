"""Greedy decoding with a cache whose slots are dealt to the ranks in turn, and a split head."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"tp": 4}
BATCH, SLOTS, WIDTH, VOCABULARY, PADDED, WINDOW = 6, 24, 8, 29, 32, 10
SPECS = {"embed": P(), "qkv": P(), "sink": P(), "head": P(None, "tp")}


def arguments(normal, rng):
    params = {
        "embed": normal(VOCABULARY, WIDTH),
        "qkv": normal(3, WIDTH, WIDTH, scale=0.4),
        "sink": normal(1, scale=0.3),
        "head": normal(WIDTH, PADDED, scale=0.5),
    }
    cache = normal(SLOTS // 4, 4, 2, BATCH, WIDTH)
    return params, cache, rng.integers(VOCABULARY, size=BATCH), rng.integers(5, 20, size=BATCH)


def attend(q, cache, positions, lengths, sink):
    scores = jnp.einsum("bd,sbd->bs", q, cache[:, 0]).astype("float32") / WIDTH**0.5
    age = lengths[:, None] - positions
    scores = jnp.where((age >= 0) & (age < WINDOW), scores - 0.1 * age, -1e9)
    top = lax.pmax(scores.max(1, keepdims=True), "tp")
    weights = jnp.exp(scores - top)
    total = lax.psum(weights.sum(1, keepdims=True), "tp") + jnp.exp(sink - top)
    mixed = jnp.einsum("bs,sbd->bd", weights, cache[:, 1])
    return (lax.psum(mixed, "tp") / total).astype(q.dtype)


def logits_of(h, head, ids):
    """The head is rounded to 4 bits, with one scale for the whole matrix."""
    scale = lax.pmax(jnp.abs(head).max(), "tp") / 7
    logits = (h @ jnp.round(head / scale) * scale).astype("float32")
    return jnp.where(ids < VOCABULARY, logits, -1e9)


def choose(logits, ids):
    best = lax.all_gather(logits.max(1), "tp")
    candidates = lax.all_gather(ids[logits.argmax(1)], "tp")
    tokens = jnp.take_along_axis(candidates, best.argmax(0)[None], 0)[0]
    normalizers = lax.all_gather(jax.nn.logsumexp(logits, 1), "tp")
    return tokens, best.max(0) - jax.nn.logsumexp(normalizers, 0)


def step(params, cache, tokens, lengths):
    rank, ranks = lax.axis_index("tp"), lax.axis_size("tp")
    pages, page = cache.shape[:2]
    positions = (jnp.arange(pages)[:, None] * page * ranks + rank * page + jnp.arange(page)).ravel()
    columns = params["head"].shape[1]
    ids = rank * columns + jnp.arange(columns)

    def decode(state, _):
        slots, tokens, lengths = state
        x = params["embed"][tokens]
        qkv = x @ params["qkv"]
        is_new = positions[:, None] == lengths
        slots = jnp.where(is_new[:, None, :, None], qkv[1:], slots)
        h = x + attend(qkv[0], slots, positions, lengths, params["sink"])
        logits = logits_of(h, params["head"], ids)
        logits = logits - 2.0 * (ids == tokens[:, None])  # Discourages repetition.
        tokens, log_chance = choose(logits, ids)
        return (slots, tokens, lengths + 1), (tokens, log_chance)

    state = cache.reshape(-1, 2, BATCH, WIDTH), tokens, lengths
    (slots, _, _), (tokens, log_chances) = lax.scan(decode, state, length=3)
    return slots.reshape(cache.shape), tokens, log_chances


def build(mesh):
    cache = P(None, "tp")
    specs = {"in_specs": (SPECS, cache, P(), P()), "out_specs": (cache, P(), P())}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
