"""Settings that `rsdist run` refuses, and those of an elastic job."""

import signal

import pytest

from rsdist.backends.xla import gpus
from rsdist.cli import main
from tests.launch.jobs import write_script


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rdzv-conf read_timeout=0", "more than 0 seconds"),
        ("--rdzv-conf keep_alive_interval=0s", "more than 0 seconds"),
        ("-n 2 --local-ranks-filter 7", "the last local rank is 1"),
    ],
)
def test_settings_that_cannot_hold_are_refused(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["run", *flags.split(), write_script(tmp_path, "")])
    assert message in capsys.readouterr().err


def test_an_elastic_rank_and_its_replacement_start_with_their_gpus(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gpus, "found", lambda _: [gpus.Gpu(str(n), str(n)) for n in range(4)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    body = """
    print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
    sys.exit(rank == 1 and restart == 0)
    """
    main(["run", "-n2", "--min-ranks=1", "--max-restarts=1", write_script(tmp_path, body)])
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["[rank 0] 4,6 false", "[rank 1] 5,7 false", "[rank 1] 5,7 false"]


def test_an_elastic_rank_is_replaced_no_more_often_than_allowed(tmp_path, capsys):
    script = write_script(tmp_path, "print(restart); sys.exit(3)")
    assert main(["run", "--min-ranks=1", "--max-restarts=2", script]) == 3
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["0", "1", "2"]


def test_a_stopped_rank_is_given_up_after_the_interval_times_the_attempts(tmp_path, capsys):
    script = write_script(tmp_path, "os.kill(os.getpid(), signal.SIGSTOP)")
    patience = "--rdzv-conf=keep_alive_interval=0.5,keep_alive_max_attempt=3"
    assert main(["run", "--min-ranks=1", patience, script]) == 128 + signal.SIGKILL
    assert "it was stopped for 1.5 s" in capsys.readouterr().err
