"""Data-parallel distillation from a centred teacher, with gradients summed by hand."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"host": 2, "chip": 3}
AXES = ("host", "chip")
TEMPERATURE, MAX_NORM = 2.0, 0.5


def arguments(normal, rng):
    student = {"hidden": normal(7, 10, scale=0.5), "head": normal(10, 5)}
    teacher = {"hidden": normal(7, 14, scale=0.5), "head": normal(14, 5)}
    labels = rng.integers(-3, 5, 24).astype("int32")  # Negative ones are missing.
    return student, teacher, normal(5, scale=0.3), normal(24, 7), labels


def student_logits(student, x):
    h = (x @ student["hidden"]).astype("float32")
    mean = rsdist.all_reduce(h.mean(0), AXES, op="mean")
    variance = rsdist.all_reduce(jnp.square(h - mean).mean(0), AXES, op="mean")
    h = jax.nn.gelu((h - mean) * lax.rsqrt(variance + 1e-3))
    return (h.astype(x.dtype) @ student["head"]).astype("float32")


def local_loss(student, x, targets, is_kept, labels):
    """This rank's share of the loss: the shares add up to the whole."""
    logits = student_logits(student, x)
    soft = -(targets * jax.nn.log_softmax(logits / TEMPERATURE)).sum(-1)
    hard = -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits)).sum(-1)
    kept = rsdist.all_reduce(is_kept.sum(), AXES)
    labelled = rsdist.all_reduce((labels >= 0).sum(), AXES)
    fit = (soft * is_kept).sum() / jnp.maximum(kept, 1) + hard.sum() / jnp.maximum(labelled, 1)
    decay = 0.01 * jnp.square(student["head"].astype("float32")).sum()
    return fit + decay / rsdist.size(AXES)


def step(student, teacher, centre, x, labels):
    scores = (jnp.tanh(x @ teacher["hidden"]) @ teacher["head"]).astype("float32")
    targets = jax.nn.softmax((scores - centre) / TEMPERATURE)
    confidence = targets.max(-1)
    threshold = jnp.quantile(rsdist.all_gather(confidence, AXES, tiled=True), 0.3)
    is_kept = confidence > threshold
    share, grads = jax.value_and_grad(local_loss)(student, x, targets, is_kept, labels)
    grads = rsdist.all_reduce(grads, AXES)
    squares = sum(jnp.square(g.astype("float32")).sum() for g in jax.tree.leaves(grads))
    factor = jnp.minimum(1, MAX_NORM * lax.rsqrt(squares))
    grads = jax.tree.map(lambda g: g * factor.astype(g.dtype), grads)
    batch_centre = rsdist.all_reduce(scores.mean(0), AXES, op="mean")
    centre = 0.8 * centre + 0.2 * batch_centre.astype(centre.dtype)
    loss = rsdist.all_reduce(share, AXES)
    return loss, grads, centre


def build(mesh):
    specs = P(), P(), P(), P(AXES), P(AXES)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))
