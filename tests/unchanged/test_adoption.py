"""Scripts that call `jax.distributed.initialize`, with and without rsdist's own call."""

import os
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from harness.processes import environment, free_port, run
from rsdist.runtime.jax.calls import _refuse_other_interfaces

long = pytest.mark.long

START = """
import os, sys, time
import jax, numpy as np
RANK = int(os.getenv("RANK") or os.getenv("PROCESS_ID") or os.getenv("SLURM_PROCID") or 0)

def total(length=3):
    step = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
    x = np.ones((jax.local_device_count(), length), np.float32)
    assert np.asarray(step(x))[0, 0] == jax.device_count()
    return "shared memory" if "rsdist_all_reduce" in step.lower(x).compile().as_text() else "Gloo"

def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it did not raise")
"""


@pytest.fixture
def script(tmp_path):
    def write(text, start=START):
        (tmp_path / "script.py").write_text(start + textwrap.dedent(text))
        return tmp_path / "script.py"

    return write


def launched(path, size=2, flags=(), **settings):
    return run(sys.executable, "-m", "rsdist", "run", "-n", size, *flags, path, **settings).stdout


def by_hand(path, variables_for, **settings):
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(run, sys.executable, path, **variables_for(r), **settings) for r in (0, 1)
        ]
    return "".join(each.result().stdout for each in runs)


def test_an_unchanged_script_gets_shared_memory_and_named_errors(script, tmp_path):
    path = script("""
        from jax.distributed import initialize
        assert "got num_processes=3, but this is rank" in error_of(lambda: initialize(None, 3))
        assert "got process_id=" in error_of(lambda: initialize(process_id=1 - RANK))
        initialize(f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", 2, RANK)
        assert jax.distributed.is_initialized()
        jax.config.update("jax_num_cpu_devices", 2)
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={os.path.dirname(__file__)}/dump"
        assert (jax.process_index(), jax.device_count(), total()) == (RANK, 4, "shared memory")
        assert "rank 1: all_reduce(float32[4], op=SUM)" in error_of(lambda: total(3 + RANK))
        jax.distributed.shutdown()
        assert not jax.distributed.is_initialized() and jax.process_index() == RANK
    """)
    launched(path)
    assert any((tmp_path / "dump").iterdir())


def test_the_hook_hides_nothing_and_leaves_children_alone(script, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MARK = 'the user has one'")
    look = "import sys, os; print(len(sys.meta_path), os.environ['PYTHONPATH'], sys.path[1:])"
    path = script(
        f"""
        import subprocess, sitecustomize, sys
        print(sitecustomize.MARK)
        assert not {{"jax", "rsdist", "numpy"}} & set(sys.modules)
        assert not [entry for entry in sys.path if entry.endswith("startup")]
        subprocess.run([sys.executable, "-c", {look!r}])
        """,
        start="",
    )
    own = os.pathsep.join([str(tmp_path / "own"), environment()["PYTHONPATH"]])
    output = launched(path, 1, PYTHONPATH=own)
    assert "the user has one" in output
    assert run(sys.executable, "-c", look, PYTHONPATH=own).stdout in output


@long
def test_a_world_of_one_and_a_forked_child(script):
    launched(
        script("""
            if not (child := os.fork()):
                error = error_of(jax.distributed.initialize)
                os._exit("coordinator_address should be defined" not in error)
            assert os.waitpid(child, 0)[1] == 0
            jax.distributed.initialize(local_device_ids=0, initialization_timeout=50)
            assert jax.distributed.is_initialized() and jax.process_count() == 1
            jax.distributed.shutdown()
        """),
        size=1,
    )


@long
def test_the_world_outlives_a_process_group_and_one_rank_may_shut_it_down(script):
    launched(
        script("""
            import rsdist.compat as dist
            dist.init_process_group("shm")
            jax.distributed.initialize()
            dist.destroy_process_group()
            assert (jax.process_count(), total()) == (2, "shared memory")
            if RANK == 0:
                jax.distributed.shutdown()
                jax.extend.backend.clear_backends()
                assert jax.device_count() == 1
        """)
    )


def test_a_bind_address_must_include_the_one_that_rank_0_listens_on():
    listening = "192.0.2.1"  # Only compared: no socket is opened.
    for host in (listening, "0.0.0.0", "[::]"):
        _refuse_other_interfaces({"coordinator_bind_address": f"{host}:1234"}, listening)
    with pytest.raises(ValueError, match="--local-addr"):
        _refuse_other_interfaces({"coordinator_bind_address": "127.0.0.1:1234"}, listening)


OWN_WORLD = """
address = f"127.0.0.1:{os.environ['PORT']}"
def jaxs_call():
    jax.distributed.initialize(address, 2, RANK, coordinator_bind_address=address)
"""


@long
def test_the_switch_leaves_the_call_to_jax(script):
    text = OWN_WORLD + "jaxs_call()\nassert total() == 'Gloo' and 'rsdist' not in sys.modules"
    launched(script(text), PORT=free_port(), RSDIST_ADOPT_JAX=" Off")


@long
@pytest.mark.parametrize(
    "calls",
    [
        "jaxs_call(); rsdist.initialize(60); set_devices()",
        "rsdist.initialize(60); jaxs_call(); set_devices()",
        "jaxs_call(); set_devices(); jax.devices(); rsdist.initialize(60)",
    ],
)
def test_both_calls_in_either_order_under_any_launcher(script, calls):
    path = script(f"""
import rsdist
set_devices = lambda: jax.config.update("jax_num_cpu_devices", 2)
{OWN_WORLD}
{calls}
assert (jax.device_count(), total()) == (4, "shared memory")
assert "rank 1: all_reduce(float32[4], op=SUM)" in error_of(lambda: total(3 + RANK))
jax.distributed.shutdown()
""")
    shared = {"PORT": free_port(), "MASTER_PORT": free_port(), "MASTER_ADDR": "127.0.0.1"}
    by_hand(path, lambda rank: {"RANK": rank, "WORLD_SIZE": 2, **shared})


@long
@pytest.mark.parametrize("other", ["time.sleep(0)", "wait_for_the_file()"])
def test_one_rank_may_compute_while_the_other_never_does(script, other):
    launched(
        script(f"""
            import rsdist
            def wait_for_the_file():
                while not os.path.exists(__file__ + ".done"):
                    time.sleep(0.05)
            rsdist.initialize(60)
            if RANK == 0:
                time.sleep(2)
                if not (child := os.fork()):
                    os._exit(jax.process_count())
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
                assert jax.numpy.arange(4).sum() == 6 and jax.device_count() == 2
                open(__file__ + ".done", "w").close()
            else:
                {other}
        """)
    )


@long
@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_PROCID={0} SLURM_LOCALID={0} SLURM_NTASKS=2 SLURM_JOB_ID=7 "
        "SLURM_STEP_NODELIST=localhost JAX_COORDINATOR_ADDRESS=127.0.0.1:{1}",
        "PROCESS_ID={0} NUM_PROCESSES=2 COORDINATOR_ADDRESS=127.0.0.1 COORDINATOR_PORT={1}",
    ],
    ids=["djaxrun", "JAXJob"],
)
def test_launchers_that_were_made_for_jaxs_call(script, variables):
    path = script("""
        import rsdist
        rsdist.initialize(60)
        assert (jax.process_index(), jax.process_count(), total()) == (RANK, 2, "shared memory")
    """)
    port = free_port()
    by_hand(path, lambda rank: dict(x.split("=") for x in variables.format(rank, port).split()))


@long
def test_what_would_go_wrong_without_a_sign_is_refused(script):
    launched(
        script("""
            import rsdist
            for name in {"jax_distributed_verify_secure_credentials"} & set(jax.config.values):
                error = error_of(lambda: jax.distributed.initialize(mtls_ca_file="ca.pem"))
                assert "not encrypted" in error
                jax.config.update(name, True)
                for call in (rsdist.initialize, jax.distributed.initialize):
                    assert "asks for encrypted connections" in error_of(call)
                jax.config.update(name, False)
            jax.set_mesh(jax.make_mesh((1,), ("data",)))
            assert "Call rsdist.initialize() first" in error_of(rsdist.initialize)
            assert "must be called before" in error_of(jax.distributed.initialize)
        """)
    )


@long
def test_a_stopped_rank_is_given_up_after_the_heartbeats_timeout(script):
    path = script(f"""
        jax.distributed.initialize(heartbeat_timeout_seconds=2)
        total()
        if RANK == 1:
            os.kill(os.getpid(), {signal.SIGSTOP})
        total()
    """)
    output = launched(path, flags=["--grace-period", 0.5], check=False)
    assert "timed out after 2 s waiting for rank 1 (rank 1 does not answer)" in output


@long
def test_shutdown_waits_for_a_late_rank_as_long_as_it_was_told(script):
    path = script("""
        jax.distributed.initialize(shutdown_timeout_seconds=1)
        if RANK == 0:
            print(error_of(jax.distributed.shutdown))
            open(__file__ + ".done", "w").close()
        end = time.monotonic() + 20
        while not os.path.exists(__file__ + ".done") and time.monotonic() < end:
            time.sleep(0.05)
    """)
    assert "shutdown timed out after 1 s waiting for rank 1" in launched(path)


BREAKAGES = {
    "no memfd_create": ("del os.memfd_create", None),
    "no extension API": (
        "import jax.extend.xla as x; del x.PipelineStage",
        "",
    ),
    "a renamed argument": (
        "from jax._src import compiler as c; f = c.compile_or_get_cached\n"
        "c.compile_or_get_cached = lambda *a, **k: f(*a, **k)",
        "this JAX compiles without the argument",
    ),
    "a core that does not load": (
        "import ctypes, functools; ctypes.PyDLL = lambda _: ctypes.CDLL(__file__)",
        "the native core does not load",
    ),
    "a newer JAX": (
        "from rsdist.runtime.compiled import compiler as c; c.NEWEST_TESTED_JAX = ()",
        None,
    ),
    "a newer JAX on which the pass fails": (
        "from rsdist.runtime.compiled import compiler as c; c.NEWEST_TESTED_JAX = ()\n"
        "c.__name__ = 'tests.unchanged.wrong_pass'",
        "a sum over subgroups gave",
    ),
}


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("kind", BREAKAGES)
def test_a_failure_in_one_ranks_set_up_gives_gloo_on_all_and_one_warning(script, kind):
    breakage, cause = BREAKAGES[kind]
    broken = f"if RANK == {int(cause is not None)}:\n{textwrap.indent(breakage, '    ')}\n"
    output = launched(script(broken + "jax.distributed.initialize(); print('by', total())"))
    if cause is None:
        assert output.count("by shared memory") == 2 and "rsdist:" not in output
    else:
        assert output.count("by Gloo") == 2 and output.count("compiled steps stay on Gloo") == 1
        assert "rank 1 cannot share memory" in output and cause in output


@long
def test_a_step_that_donates_names_a_stuck_rank(script):
    path = script("""
        import rsdist
        rsdist.initialize(60)
        step = jax.pmap(lambda x: jax.lax.psum(x, "i") / 2, "i", donate_argnums=0)
        x = step(np.ones((1, 1000), np.float32))
        for _ in range(3):
            before, x = x, step(x)
            assert before.is_deleted() and np.asarray(x)[0, 0] == 1
        rsdist.runtime.job.current().set_timeout(2)
        if RANK == 1:
            time.sleep(8)
        else:
            print(error_of(lambda: step(x).block_until_ready()))
    """)
    output = launched(path)
    assert "waiting for rank 1 (rank 1 is alive, and has not reached it)" in output
    assert output.count("Use JAX 0.11 or later") == (jax.__version_info__ < (0, 11))


@long
def test_two_different_pmaps_do_not_pair(script):
    launched(
        script("""
            def train_step(x):
                return jax.lax.psum(x, "i")
            def eval_step(x):
                return jax.lax.psum(x, "i")
            jax.distributed.initialize()
            step = jax.pmap([train_step, eval_step][RANK], "i")
            error = error_of(lambda: np.asarray(step(np.ones((1, 3)))))
            assert "MismatchError" in error and "in train_step" in error and "in eval_step" in error
        """)
    )
