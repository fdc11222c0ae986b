import jax.numpy as jnp

from rsdist.backends.xla.buffer_pool import BufferPool


def test_a_result_is_spare_only_for_its_program_and_once_its_last_view_is_gone():
    spares, result = BufferPool(), jnp.zeros(1 << 18)
    piece = spares.lend("sum", result)[5:].view("u1")
    assert spares.take("sum") is None
    del piece
    assert spares.take("product") is None
    assert spares.take("sum") is result
    assert spares.take("sum") is None
