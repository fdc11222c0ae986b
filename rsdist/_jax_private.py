"""Every use of private JAX API, each with a test in tests/test_jax_private.py.

A function that gives `Changes` describes a patch, which `runtime/jax/patches.py` installs. One that
a job can do without imports what it needs itself, in case a newer JAX lacks that.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jaxlib import _jax, xla_client

# The coordinator's process runs this file alone, and starts three times sooner without `jax`.
if __package__:
    from jax._src import api, config, dispatch, distributed, util, xla_bridge
    from jax._src.interpreters import pxla

Changes = list[tuple[Any, str, Any]]
"""Objects, each with the name of an attribute and its new value."""

# rsdist watches the ranks itself. JAX would abort the process when one of its own limits passed.
_NEVER_SECONDS = 30 * 24 * 3600
_NEVER_MINUTES = _NEVER_SECONDS // 60


def start_coordinator(address: str, size: int) -> Any:
    """Serves JAX's coordination service, in a mode where a death aborts no other process."""
    return _jax.get_distributed_runtime_service(
        address,
        size,
        heartbeat_timeout=_NEVER_SECONDS,
        cluster_register_timeout=_NEVER_SECONDS,
        recoverable=True,
    )


def connect_to_coordinator(address: str, rank: int) -> Any:
    client = _jax.get_distributed_runtime_client(
        address,
        rank,
        init_timeout=_NEVER_SECONDS,
        heartbeat_timeout=_NEVER_SECONDS,
        shutdown_on_destruction=False,
        use_compression=True,
    )
    client.connect()
    return client


def gloo_collectives(coordination: Any, host: str) -> Any:
    """Gloo, listening on `host`. No public option chooses that address."""
    return _jax.make_gloo_tcp_collectives(coordination, hostname=host)


def separate_cpu_client(coordination: Any, gloo: Any, rank: int, size: int, devices: int) -> Any:
    """A CPU client that spans processes, and that `jax.devices()` knows nothing of."""
    return xla_client.make_cpu_client(
        asynchronous=False,
        distributed_client=coordination,
        node_id=rank,
        num_nodes=size,
        collectives=gloo,
        num_devices=devices,
        get_local_topology_timeout_minutes=_NEVER_MINUTES,
        get_global_topology_timeout_minutes=_NEVER_MINUTES,
    )


def default_cpu_client(gloo: Any = None) -> Any:
    """The CPU client that JAX would make by itself, on the given Gloo."""
    return xla_bridge.make_cpu_client(gloo)


def around_backend_starts(start: Callable[[str, Callable[[], Any]], Any]) -> Changes:
    """Has `start(platform, jaxs_start)` give each backend."""
    original = xla_bridge._init_backend
    return [(xla_bridge, "_init_backend", lambda name: start(name, lambda: original(name)))]


def has_backends() -> bool:
    return xla_bridge.backends_are_initialized()


def _redirect(function: Any, target: Callable[..., Any]) -> Changes:
    """Others hold the function itself, having imported or registered it, so its code changes."""

    def forward(*args: Any, _target: Any, **kwargs: Any) -> Any:
        return _target(*args, **kwargs)

    return [
        (function, "__signature__", inspect.signature(function)),
        (function, "__kwdefaults__", {"_target": target}),
        (function, "__code__", forward.__code__),
    ]


def answer_distributed_calls(
    initialize: Callable[..., None], shutdown: Callable[[], None]
) -> Changes:
    return _redirect(distributed.initialize, initialize) + _redirect(distributed.shutdown, shutdown)


def before_exit(function: Callable[[], None]) -> Changes:
    """Precedes JAX's own `atexit` handler. `function` must remove the patch."""

    def clean_up() -> None:
        try:
            function()
        finally:
            api.clean_up()

    return _redirect(api.clean_up, clean_up)


def set_partition(index: int) -> None:
    distributed.global_state.partition_index = index


def set_world(coordination: Any, address: str | None, rank: int, size: int) -> None:
    """Does what `jax.distributed.initialize` does, less hosting the coordinator in rank 0."""
    distributed.global_state.client = coordination
    distributed.global_state.coordinator_address = address
    distributed.global_state.process_id = rank
    distributed.global_state.num_processes = size


def joined_world() -> tuple[Any, str | None, int, int]:
    """What `set_world` takes, as it is now. Asking starts no backend."""
    state = distributed.global_state
    if state.client is None and xla_bridge.backends_are_initialized():
        # The hosts of a TPU pod find each other without a coordinator.
        return None, None, xla_bridge.process_index(), xla_bridge.process_count()
    return state.client, state.coordinator_address, state.process_id, state.num_processes


def ask_coordinator(question: Callable[[Any], list[Any]]) -> list[Any]:
    """`question(client)`. A job patches this, as the client waits for a lost machine for good."""
    return question(joined_world()[0])


def answer_preemption(is_reached: Callable[[int], bool]) -> Changes:
    from jax.experimental import multihost_utils

    ask = multihost_utils.reached_preemption_sync_point
    return _redirect(ask, lambda step_id: is_reached(step_id))


def without_source_locations() -> AbstractContextManager[None]:
    """Keeps file names and lines out of a program: ranks must compile the very same one."""
    return config.traceback_in_locations_limit(0)


def with_own_source_locations() -> AbstractContextManager[None]:
    """Keeps the persistent cache from giving an equal program that other lines of code made."""
    return config.compilation_cache_include_metadata_in_key(True)


def without_caching() -> AbstractContextManager[None]:
    """Keeps what this thread compiles out of the persistent cache."""
    return config.persistent_cache_min_compile_time_secs(float("inf"))


def attention_without_cudnn() -> Changes:
    """Lets cuDNN's attention trace without cuDNN, as a call that XLA does not look into."""
    from jax._src.cudnn import fused_attention_stablehlo as attention

    name = attention.get_custom_call_name
    return [
        (attention, "check_cudnn_version", lambda: 91200),
        (attention, "check_compute_capability", lambda _: True),
        (attention, "get_custom_call_name", lambda *a, **k: name(*a, **k).lstrip("_")),
    ]


def place_shard(aval: Any, sharding: Any, shard: Any, device: Any, committed: bool = True) -> Any:
    """An array from this process's only shard of it, several times sooner than `device_put`."""
    return pxla.batched_device_put(aval, sharding, [shard], [device], committed, enable_x64=True)


def annotate_programs(name: str, value_for: Callable[[Any, Sequence[Any]], str | None]) -> Changes:
    """Gives each program a frontend attribute before it is compiled or looked up in the cache.

    `value_for` gets the client and the device of each partition, which a compiler pass is not
    told. With None the program is left as it is.
    """
    from jax._src import compiler
    from jaxlib.mlir import ir

    original, key = compiler.compile_or_get_cached, "mhlo.frontend_attributes"
    signature = inspect.signature(original)
    for needed in ("backend", "computation", "compile_options", "executable_devices"):
        if needed not in signature.parameters:
            raise TypeError(f"this JAX compiles without the argument {needed}")

    @functools.wraps(original)
    def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        value = value_for(given["backend"], list(given["executable_devices"]))
        if value is None or given["compile_options"].executable_build_options.num_replicas != 1:
            return original(*args, **kwargs)
        # A copy, since JAX keeps the module and may export it.
        module = ir.Module.create(ir.Location.unknown(given["computation"].context))
        source, attributes = given["computation"].operation, module.operation.attributes
        with module.context, source.location:
            for operation in given["computation"].body.operations:
                operation.clone(ir.InsertionPoint(module.body))
            for each in source.attributes:
                attributes[each] = source.attributes[each]
            present: Any = ir.DictAttr(attributes[key]) if key in attributes else ()
            others = {each.name: each.attr for each in present}
            attributes[key] = ir.DictAttr.get({**others, name: ir.StringAttr.get(value)})
        return original(**{**given, "computation": module})

    return [(compiler, "compile_or_get_cached", compile_or_get_cached)]


def name_pmaps() -> Changes:
    """Has a `pmap`'s program take its function's name, as under `jit`. JAX gives all one name."""
    from jax._src import pmap

    def shard_map(inner: Any, **settings: Any) -> Any:
        if (function := inspect.getclosurevars(inner).nonlocals.get("fun")) is not None:
            is_wrapped = type(function).__name__ == "WrappedFun"  # Before JAX 0.11.
            inner.__name__ = util.fun_name(function.f if is_wrapped else function)
        return original(inner, **settings)

    original = pmap.shard_map
    return [(pmap, "shard_map", shard_map)]


def transform_cpu_programs(name: str, edit: Callable[[bytes], bytes | None]) -> Callable[[], None]:
    """Adds a compiler pass, and returns the function that removes it.

    `jax.extend.xla` does the same, but from 0.12 on it also starts the backends.
    """
    from jax._src.lib import _xla
    from jax.extend.xla import PipelineStage

    stage = PipelineStage.PRE_SCHEDULER.value
    _xla.register_xla_transform(name, stage, edit)
    return functools.partial(_xla.clear_xla_transform, name, stage)


def around_calls(
    wrapper_for: Callable[[Any, Sequence[Any], Callable[[], bytes]], Callable[..., Any] | None],
) -> Changes:
    """Has some programs run as `wrapper(call, *args)`, where `call` returns a list of arrays.

    `wrapper_for` gets a program's client, its devices, and a function that serializes it.
    """

    class Wrapped(functools.partial):
        """Being no `ExecuteReplicated`, it keeps the program off JAX's path through C++."""

        def __getattr__(self, name: str) -> Any:
            return getattr(self.args[0], name)

    def build_unsafe_call(self: Any) -> Any:
        found = wrapper_for(self.backend, list(self.device_list), lambda: _hlo(self.xla_executable))
        return Wrapped(found, original(self)) if found else original(self)

    original = pxla.UnloadedMeshExecutable.build_unsafe_call
    return [(pxla.UnloadedMeshExecutable, "build_unsafe_call", build_unsafe_call)]


def devices_of(step: Any) -> list[Any]:
    """The device of each partition of a lowered or compiled step, also a compile-only one."""
    if hasattr(step, "compile"):
        return list(step._lowering._device_list)
    return list(step._executable._unloaded_executable.device_list)


def serialized_program(compiled: Any) -> bytes:
    """The `HloModuleProto` of a compiled step, of which JAX offers only the text."""
    return _hlo(compiled.runtime_executable())


def _hlo(executable: Any) -> bytes:
    return executable.hlo_modules()[0].as_serialized_hlo_module_proto()


def finish_effects() -> None:
    """`jax.effects_barrier`, but it drops a step's error, which JAX would raise again and again."""
    try:
        dispatch.wait_for_tokens()
    except _jax.JaxRuntimeError:
        dispatch.runtime_tokens.clear()


def clear_strong_caches() -> None:
    """Empties JAX's memos on shapes and shardings, which keep the devices in their keys alive.

    Unlike `jax.clear_caches`, it leaves compiled programs, whose caches have weak keys.
    """
    for cache in list(util._caches):
        if "Weakref" not in type(cache).__name__:
            cache.cache_clear()


def shard_map_arguments() -> list[tuple[tuple[int, ...], Any]]:
    """The shape and spec of each array that the innermost `shard_map` being traced was given."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "_shard_map.<locals>.wrapped":
            given = (frame.f_locals.get(name, ()) for name in ("dyn_args", "in_specs_flat"))
            return [(getattr(x, "shape", ()), spec) for x, spec in zip(*given, strict=False)]
    return []


def step_that_made(value: Any) -> tuple[Any, list[Any]]:
    """The equation being traced that gives `value`, and its inputs. None for an argument."""
    step = getattr(value, "parent", None)
    return step, step.in_tracers if step else []
