"""Graph attention with nodes and edges split over ranks, in no order. `check_vma` is off."""

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.ops import segment_max, segment_sum

MESH = {"graph": 4}
NODES, EDGES, WIDTH, CLASSES = 20, 72, 8, 3


def arguments(normal, rng):
    params = {
        "message": normal(WIDTH, WIDTH, scale=0.4),
        "attend": normal(2 * WIDTH, scale=0.4),
        "update": normal(2 * WIDTH, WIDTH, scale=0.3),
        "head": normal(WIDTH, CLASSES, scale=0.7),
    }
    labels = rng.integers(-1, CLASSES, size=NODES)  # -1 where a node has none
    return params, normal(NODES, WIDTH), rng.integers(NODES, size=(EDGES, 2)), labels


def to_owners(values, targets):
    partial = segment_sum(values, targets, NODES)
    return lax.psum_scatter(partial, "graph", tiled=True)


def edge_softmax(scores, targets):
    top = segment_max(lax.stop_gradient(scores), targets, NODES)
    top = lax.pmax(top, "graph")
    weights = jnp.exp(scores - top[targets])
    totals = lax.psum(segment_sum(weights, targets, NODES), "graph")
    return weights / totals[targets]


def attention(params, h, sources, targets):
    table = lax.all_gather(h, "graph", tiled=True)
    scores = jnp.concatenate([table[sources], table[targets]], -1) @ params["attend"]
    messages = edge_softmax(scores, targets)[:, None] * (table[sources] @ params["message"])
    received = to_owners(messages, targets)
    return h + jnp.tanh(jnp.concatenate([h, received], -1) @ params["update"])


def smooth(h, sources, targets):
    """The mean over a node's neighbours and itself."""
    degrees = to_owners(jnp.ones(len(targets), h.dtype), targets) + 1
    neighbours = lax.all_gather(h, "graph", tiled=True)[sources]
    summed = to_owners(neighbours, targets) + h
    return summed / degrees[:, None]


def loss_share(params, h, edges, labels):
    sources, targets = edges.T
    h = smooth(attention(params, h, sources, targets), sources, targets)
    context = lax.psum(h.sum(0), "graph") / NODES
    scores = jax.nn.log_softmax(((h + context) @ params["head"]).astype("float32"))
    losses = -(scores * jax.nn.one_hot(labels, CLASSES)).sum(-1)
    labelled = lax.psum((labels >= 0).sum(), "graph")
    return losses.sum() / jnp.maximum(labelled, 1), losses


def step(params, h, edges, labels):
    (share, losses), grads = jax.value_and_grad(loss_share, has_aux=True)(params, h, edges, labels)
    loss, grads = lax.psum((share, grads), "graph")
    worst = lax.pmax(losses.max(), "graph")
    return loss, grads, worst


def build(mesh):
    specs = {"in_specs": (P(), P("graph"), P("graph"), P("graph")), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
