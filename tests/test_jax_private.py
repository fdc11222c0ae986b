"""One test for each use of private JAX API, so that a new JAX fails here first."""

import contextlib
import inspect
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import rsdist
from harness.processes import free_port, run
from rsdist import _jax_private
from rsdist.runtime.jax.patches import Patches
from tests.worlds import call, launch


@contextlib.contextmanager
def patched(changes):
    with Patches() as patches:
        patches.apply(changes)
        yield patches


def coordinate():
    address = f"127.0.0.1:{free_port()}"
    service = _jax_private.start_coordinator(address, 1)
    client = _jax_private.connect_to_coordinator(address, 0)
    client.key_value_set("key", "value")
    assert client.blocking_key_value_get("key", 1000) == "value"

    gloo = _jax_private.gloo_collectives(client, "127.0.0.9")
    assert "127.0.0.9" in {link.laddr.ip for link in psutil.Process().net_connections()}

    separate = _jax_private.separate_cpu_client(client, gloo, 0, 1, devices=3)
    assert len(separate.devices()) == 3 and not set(separate.devices()) & set(jax.devices("cpu"))
    assert _jax_private.default_cpu_client().platform == "cpu"

    _jax_private.set_world(client, address, 0, 1)
    assert jax.distributed.is_initialized()
    assert _jax_private.joined_world() == (client, address, 0, 1)
    client.key_value_set("folder/key", "value")
    entries = _jax_private.ask_coordinator(lambda client: client.key_value_dir_get("folder/"))
    assert entries == [("folder/key", "value")]
    _jax_private.set_world(None, None, 0, 1)
    assert not jax.distributed.is_initialized()
    assert _jax_private.joined_world() == (None, None, 0, 1)
    client.shutdown()
    service.shutdown()


def test_the_question_of_preemption_can_be_answered():
    from jax.experimental import multihost_utils

    ask = multihost_utils.reached_preemption_sync_point
    with patched(_jax_private.answer_preemption(lambda step: step == 7)):
        assert ask(7) and ask(step_id=7) and not ask(6)
    assert not multihost_utils.reached_preemption_sync_point(7)


def test_strong_caches_are_cleared_and_compiled_programs_stay():
    traces = []
    double = jax.jit(lambda x: traces.append(x.shape) or 2 * x)
    double(np.ones(3))
    from jax._src import util

    memo = util.cache()(lambda x: object())
    before = memo(1)
    assert memo(1) is before
    _jax_private.clear_strong_caches()
    assert memo(1) is not before
    assert double(np.ones(3)).sum() == 6 and len(traces) == 1


def test_the_distributed_runtime():
    launch(1, coordinate)


def test_without_source_locations():
    def text():
        return jax.jit(lambda x: x + 1).lower(1.0).as_text(debug_info=True)

    assert Path(__file__).name in text()
    with _jax_private.without_source_locations():
        assert Path(__file__).name not in text()


def test_place_shard_keeps_64_bits():
    device, shard = jax.devices()[0], np.array([2**40 + 1])
    with jax.enable_x64():
        aval = jax.core.ShapedArray(shard.shape, shard.dtype)
    placed = _jax_private.place_shard(aval, jax.device_put(0, device).sharding, shard, device)
    assert np.asarray(placed).tolist() == [2**40 + 1]


def test_no_other_module_uses_private_jax():
    sources = Path(rsdist.__file__).parent.rglob("*.py")
    private = re.compile(r"jax\._src|(from|import) jaxlib")
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "_jax_private.py"
    ]


def test_annotate_programs_reaches_a_compiler_pass_and_tells_the_devices_in_order():
    devices, seen = jax.devices("cpu")[2::-1], []
    fresh = np.random.default_rng().random()  # A program from the cache meets no pass.
    step = jax.pmap(lambda x: jax.lax.psum(x * fresh, "i"), "i", devices=devices)
    lowered = step.lower(np.ones(3))
    with Patches() as passes:
        passes.add_pass("test", seen.append)
        with patched(_jax_private.annotate_programs("note", lambda _, ds: str([d.id for d in ds]))):
            lowered.compile()
        jax.jit(lambda x: x * fresh).lower(1.0).compile()
    assert [b"[2, 1, 0]" in module for module in seen] == [True, False]
    assert "note" not in lowered.as_text()


def test_a_pmap_takes_its_functions_name():
    def train_step(x, scale):
        return x * scale

    with patched(_jax_private.name_pmaps()):
        step = jax.pmap(train_step, static_broadcasted_argnums=1)
        assert "jit_train_step" in step.lower(np.ones(2), 3).as_text()


AT_EXIT = """
import atexit, jax
from rsdist.runtime.jax.patches import at_jaxs_exit
atexit.register(print, "the program's")
jax.devices()
at_jaxs_exit(lambda: print("rsdist's", jax._src.xla_bridge.backends_are_initialized()))
"""


def test_a_function_runs_between_the_programs_exit_handlers_and_jaxs():
    assert run(sys.executable, "-c", AT_EXIT).stdout == "the program's\nrsdist's True\n"


def test_the_arguments_of_the_surrounding_shard_map():
    def inside(*_):
        assert _jax_private.shard_map_arguments() == [((4, 2), jax.P("i")), ((), jax.P())]
        return 0

    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], ("i",)), (jax.P("i"), None, jax.P())
    mapped = jax.shard_map(inside, mesh=mesh, in_specs=specs, out_specs=jax.P())
    jax.eval_shape(lambda: mapped([np.ones((4, 2))], "static", 1.0))
    assert not _jax_private.shard_map_arguments()


def test_the_devices_and_the_program_of_a_compiled_step():
    devices = jax.devices()[2::-1]
    lowered = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i", devices=devices).lower(np.ones(3))
    compiled = lowered.compile()
    assert _jax_private.devices_of(lowered) == _jax_private.devices_of(compiled) == devices
    assert b"all-reduce" in _jax_private.serialized_program(compiled)


def start_backends_on_another_thread():
    started = {}

    def start(platform, jaxs_start):
        return started.setdefault(platform, ThreadPoolExecutor().submit(jaxs_start).result())

    Patches().apply(_jax_private.around_backend_starts(start))
    _jax_private.transform_cpu_programs("test", lambda _: None)()
    assert not _jax_private.has_backends()
    assert jax.devices()[0].client is started["cpu"] and _jax_private.has_backends()


def test_backends_start_through_a_hook_and_not_for_a_pass():
    run(sys.executable, *call(start_backends_on_another_thread))


def test_the_calls_of_jax_distributed_can_be_answered():
    from jax._src.distributed import global_state
    from jax.distributed import initialize, shutdown

    calls = []
    answers = lambda *args, **kwargs: calls.append((args, kwargs)), lambda: calls.append("end")
    with patched(_jax_private.answer_distributed_calls(*answers)):
        initialize("host:1", process_id=3), shutdown()
        assert "process_id" in inspect.signature(initialize).parameters
    shutdown()
    assert calls == [(("host:1",), {"process_id": 3}), "end"]
    assert global_state.partition_index is None
    _jax_private.set_partition(3)
    assert global_state.partition_index == 3
    _jax_private.set_partition(None)


def test_a_function_wraps_every_call_of_a_program():
    seen = []

    def wrapper_for(client, devices, serialize):
        def wrapper(call, *args):
            (result,) = call(*args)
            seen.append((client.platform, len(devices), b"sine" in serialize(), result.item()))
            return [result]

        return wrapper

    with patched(_jax_private.around_calls(wrapper_for)):
        step, x = jax.jit(lambda x: jax.lax.sin(x)), np.float32(0)
        for function in (step, step.lower(x).compile()):
            assert [function(x).item() for _ in range(3)] == [0] * 3
    assert seen == [("cpu", 1, True, 0)] * 6


def test_a_failed_steps_error_is_dropped():
    from jax._src import dispatch

    class Failed:
        """What a step that failed in the background leaves. Those with callbacks fail at once."""

        def block_until_ready(self):
            raise jax.errors.JaxRuntimeError("the step failed")

    dispatch.runtime_tokens.set_output_runtime_token(jax.devices()[0], Failed())
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    _jax_private.finish_effects()
    assert jax.effects_barrier() is None


def test_with_own_source_locations():
    with _jax_private.with_own_source_locations():
        assert jax.config.jax_compilation_cache_include_metadata_in_key


def test_without_caching():
    with _jax_private.without_caching():
        assert jax.config.jax_persistent_cache_min_compile_time_secs == float("inf")


def test_step_that_made():
    def trace(x):
        step, (given,) = _jax_private.step_that_made(jax.lax.sin(x))
        assert step.primitive.name == "sin" and step.params is not None and given is x
        assert _jax_private.step_that_made(x) == _jax_private.step_that_made(1.0) == (None, [])

    jax.make_jaxpr(trace)(1.0)
