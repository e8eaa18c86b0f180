import errno
import os
import re
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import compute_scaled_error, run_command, run_failing_command

import lsscov


@pytest.fixture
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("state") / "run.npz"


def matches_sample_covariance(result, values):
    return (
        result.n_mocks == len(values)
        and compute_scaled_error(result.covariance, np.cov(values.T)) < 1e-12
    )


def test_resume_reads_only_new_mocks(mock_files, tmp_path, checkpoint):
    pattern, values = mock_files
    assert matches_sample_covariance(
        lsscov.estimate(tmp_path / "pk_?[05].txt", checkpoint=checkpoint), values[9::5]
    )
    reports = []
    assert matches_sample_covariance(
        lsscov.estimate(pattern, checkpoint=checkpoint, progress=lambda *a: reports.append(a)),
        values,
    )
    assert matches_sample_covariance(
        lsscov.estimate(pattern, checkpoint=checkpoint, progress=lambda *a: reports.append(a)),
        values,
    )
    assert reports == [(30, 30)]
    assert os.listdir(checkpoint.parent) == ["run.npz"]


def test_stack_may_be_extended_but_not_modified(rng, tmp_path, checkpoint):
    values = rng.normal(1e6, 1, (900, 7))
    for n in (300, 301, 900):
        np.save(tmp_path / "stack.npy", values[:n])
        result = lsscov.estimate(tmp_path / "stack.npy", checkpoint=checkpoint)
        assert compute_scaled_error(result.covariance, np.cov(values[:n].T - 1e6)) < 1e-12
    values[123, 4] += 1e-6
    np.save(tmp_path / "stack.npy", values)
    with pytest.raises(ValueError, match=r"stack\.npy has changed"):
        lsscov.estimate(tmp_path / "stack.npy", checkpoint=checkpoint)


def test_changed_options_or_files_raise(mock_files, tmp_path, checkpoint):
    pattern, values = mock_files
    lsscov.estimate(pattern, columns="P0", checkpoint=checkpoint)
    for options in ({"columns": "P2"}, {"columns": "P0", "x_range": (0.02, 1)}):
        with pytest.raises(ValueError, match=r"other cuts.*6 bins from x = 0.01"):
            lsscov.estimate(pattern, checkpoint=checkpoint, **options)
    path = tmp_path / "pk_7.txt"
    path.write_text("# only touched\n" + path.read_text())
    assert matches_sample_covariance(
        lsscov.estimate(pattern, columns="P0", checkpoint=checkpoint), values[:, :6]
    )
    path.write_text(path.read_text().replace("e+0", "e+1").replace("e+10", "e+00"))
    with pytest.raises(ValueError, match=r"pk_7\.txt has changed"):
        lsscov.estimate(pattern, columns="P0", checkpoint=checkpoint)
    path.unlink()
    with pytest.raises(ValueError, match=r"pk_7\.txt, which the source no longer holds"):
        lsscov.estimate(pattern, columns="P0", checkpoint=checkpoint)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-50])
    with pytest.raises(ValueError, match=r"run\.npz is truncated"):
        lsscov.estimate(pattern, columns="P0", checkpoint=checkpoint)


def test_two_runs_cannot_share_a_checkpoint(mock_files, checkpoint):
    messages = []

    def start_second_run(*_):
        messages.append(run_failing_command("mocks", mock_files[0], "--checkpoint", checkpoint))

    assert matches_sample_covariance(
        lsscov.estimate(mock_files[0], checkpoint=checkpoint, progress=start_second_run),
        mock_files[1],
    )
    assert "another run is using" in messages[0]


def test_a_failed_write_leaves_the_last_checkpoint(mock_files, tmp_path, checkpoint):
    lsscov.estimate(tmp_path / "pk_?.txt", checkpoint=checkpoint)
    before, limits = checkpoint.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"run\.npz") as caught:
            lsscov.estimate(mock_files[0], checkpoint=checkpoint)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (checkpoint.read_bytes(), os.listdir(checkpoint.parent)) == (before, ["run.npz"])


SLOW_RUN = """
import signal, sys, time, lsscov
from lsscov.mocks.readers import files
files._MAX_FILES = 2
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
def report_progress(done, total):
    print(done, flush=True)
    time.sleep(0.002)
_, source, checkpoint, seconds = sys.argv
options = {'checkpoint_seconds': float(seconds), 'progress': report_progress}
lsscov.estimate(source, checkpoint=checkpoint, **options)
"""


@pytest.fixture(scope="module")
def many_files(tmp_path_factory):
    directory, values = (
        tmp_path_factory.mktemp("many"),
        np.random.default_rng(1).normal(size=(1500, 20)),
    )
    for number, row in enumerate(values):
        np.savetxt(directory / f"{number}.txt", row)
    return directory, values


def start_run(directory, checkpoint, seconds):
    arguments = [sys.executable, "-c", SLOW_RUN, directory, checkpoint, str(seconds)]
    run = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert run.stdout.readline()
    return run


def test_resume_after_50_kills(many_files, checkpoint, rng):
    for delay in rng.uniform(0, 0.02, 50):
        with start_run(many_files[0], checkpoint, 0) as run:
            time.sleep(delay)
            run.kill()
        assert run.returncode == -signal.SIGKILL
    assert 20 < np.load(checkpoint)["n_mocks"] < 1500
    assert matches_sample_covariance(
        lsscov.estimate(many_files[0], checkpoint=checkpoint), many_files[1]
    )
    assert os.listdir(checkpoint.parent) == ["run.npz"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_saves_checkpoint(many_files, checkpoint, number):
    with start_run(many_files[0], checkpoint, 1000) as run:
        run.send_signal(number)
        last = int(["2", *run.stdout.read().split()][-1])
    assert run.returncode == -number
    assert np.load(checkpoint)["n_mocks"] == last < 1500
    assert matches_sample_covariance(
        lsscov.estimate(many_files[0], checkpoint=checkpoint), many_files[1]
    )


def test_job_array_commands(mock_files, tmp_path_factory):
    (pattern, values), directory = mock_files, tmp_path_factory.mktemp("parts")
    for index in range(3):
        run_command(
            "mocks", pattern, "--part", f"{index}/3", "-o", f"part_{index}.npz", cwd=directory
        )
    assert run_command("merge", "part_*.npz", "-o", "all.npz", cwd=directory).returncode == 0
    assert matches_sample_covariance(lsscov.load(directory / "all.npz"), values)
    assert b"/" not in np.load(directory / "all.npz")["counted_names"].tobytes()
    message = run_failing_command("merge", "all.npz", "part_1.npz", cwd=directory)
    assert re.search(r"twice: as (pk_\d+\.txt) in all\.npz, and as \1 in part_1\.npz", message)
    lsscov.estimate(pattern, columns=[2, 1], part=(0, 3)).save(directory / "swapped.npz")
    assert "is P2 at x = 0.01 in swapped.npz" in run_failing_command(
        "merge", "part_1.npz", "swapped.npz", cwd=directory
    )


def test_file_system_without_flock_raises(mock_files, checkpoint, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_not_implemented)
    with pytest.raises(OSError, match=r"run\.npz: its file system does not support flock"):
        lsscov.estimate(mock_files[0], checkpoint=checkpoint)
    assert not os.listdir(checkpoint.parent)
