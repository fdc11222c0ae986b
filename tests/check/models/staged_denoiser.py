"""A pipelined denoiser, conditioned on the noise level. The gradient is taken outside."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "stage": 3}
SPECS = {"inlet": P(), "level": P(), "blocks": P("stage"), "outlet": P()}
BATCH = P(None, "data")


def arguments(normal, rng):
    blocks = {"up": normal(6, 10, 14, scale=0.4), "down": normal(6, 14, 10, scale=0.3)}
    ends = {"inlet": normal(7, 10, scale=0.4), "outlet": normal(10, 7, scale=0.2)}
    params = {"level": normal(14), "blocks": blocks, **ends}
    return params, normal(5, 8, 7), normal(5, 8, scale=1.5)


def draw_noise(clean):
    count, rows, width = clean.shape
    examples = lax.axis_index("data") * rows + jnp.arange(rows)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(3), examples)
    noise = jax.vmap(lambda key: jax.random.normal(key, (count, width)), out_axes=1)(keys)
    return noise.astype(clean.dtype)


def run_blocks(blocks, h, condition):
    held = len(blocks["up"])
    depths = lax.axis_index("stage") * held + jnp.arange(held)

    def block(h, own):
        weights, depth = own
        update = jnp.tanh(h @ weights["up"] + condition) @ weights["down"]
        h = h + update * lax.rsqrt(1.0 + depth).astype(h.dtype)
        return h, jnp.square(update.astype("float32")).mean()

    h, energies = lax.scan(block, h, (blocks, depths))
    return h, energies.sum()


def loss_fn(params, clean, log_snr):
    stage, stages, count = lax.axis_index("stage"), lax.axis_size("stage"), len(clean)
    onward = [(i, i + 1) for i in range(stages - 1)]
    signal, noise = jax.nn.sigmoid(log_snr)[..., None], draw_noise(clean)
    tokens = (jnp.sqrt(signal) * clean + jnp.sqrt(1 - signal) * noise) @ params["inlet"]
    conditions = log_snr[..., None] * params["level"]

    def tick(carry, time):
        arrived, outputs = carry
        micro = time - stage
        is_busy = (micro >= 0) & (micro < count)
        slot = jnp.clip(micro, 0, count - 1)
        x = jnp.where(stage == 0, tokens[slot], arrived)
        y, energy = run_blocks(params["blocks"], x, conditions[slot])
        outputs = jnp.where(is_busy, outputs.at[slot].set(y), outputs)
        energy = jnp.where(is_busy, energy, 0)
        sent = lax.ppermute(y, "stage", onward)
        return (sent, outputs), energy

    empty = lax.pcast(jnp.zeros_like(tokens), "stage", to="varying")
    (_, outputs), energies = lax.scan(tick, (empty[0], empty), jnp.arange(count + stages - 1))
    hidden = lax.psum(jnp.where(stage == stages - 1, outputs, 0), "stage")
    errors = jnp.square((hidden @ params["outlet"] - noise).astype("float32")).mean(-1)
    weights = jnp.minimum(1, jnp.exp(-log_snr.astype("float32")))
    total_weight = lax.psum(weights.sum(), "data")
    fit = lax.psum((weights * errors).sum(), "data") / total_weight
    penalty = lax.psum(energies.sum(), "stage") / count
    return fit + 0.1 * lax.pmean(penalty, "data")


def build(mesh):
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=(SPECS, BATCH, BATCH), out_specs=P())
    return jax.jit(jax.value_and_grad(mapped))
