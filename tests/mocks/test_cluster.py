"""Real MPI ranks, and a real Dask cluster on the loopback interface."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_scaled_error, run_command, run_failing_command

import lsscov

pytest.importorskip("mpi4py")
pytest.importorskip("distributed")


def run_ranks(count, *arguments, cwd=None):
    launcher = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-n", str(count)]
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        capture_output=True, text=True, cwd=cwd, timeout=120, check=False,
    )  # fmt: skip


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": 50}
    options |= {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        LocalCluster(scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options) as cluster,
        Client(cluster) as connected,
    ):
        yield connected


def test_all_backends_agree_on_patchy(patchy_glob, patchy_covariance, data, client, tmp_path):
    archive = data / "patchy_pk/patchy_ngc_z3.tar.gz"
    for name, source in [("mpi.npz", patchy_glob), ("tar.npz", archive)]:
        run = run_ranks(
            3, "-m", "lsscov", "mocks", source, "--mpi", "--json", "-o", tmp_path / name
        )
        assert json.loads(run.stdout)["n_mocks"] == 2048
    run_command(
        "mocks", patchy_glob, "--scheduler", client.scheduler.address, "-o", tmp_path / "dask.npz"
    )
    checkpoint = tmp_path / "checkpoint"
    lsscov.estimate(patchy_glob.replace("patchy*", "patchy1*"), checkpoint=checkpoint)
    run_ranks(
        2,
        "-m",
        "lsscov",
        "mocks",
        patchy_glob.replace("patchy*", "patchy[1-4]*"),
        "--mpi",
        "--checkpoint",
        checkpoint,
    )
    assert np.load(checkpoint)["n_mocks"] == 1493
    for result in [
        lsscov.estimate(patchy_glob, threads=1), lsscov.estimate(patchy_glob, threads=2),
        *map(lsscov.load, tmp_path.glob("*.npz")), lsscov.load(tmp_path / "dask.npz"),
        lsscov.estimate(archive, client=client),
        lsscov.merge_estimates(lsscov.estimate(patchy_glob, part=(i, 7)) for i in range(7)),
        lsscov.estimate(patchy_glob, checkpoint=checkpoint, client=client),
    ]:  # fmt: skip
        assert result.n_mocks == 2048
        assert compute_scaled_error(result.covariance, patchy_covariance[:234, :234]) < 1e-12


ON_EVERY_RANK = """
import glob, sys
import numpy as np, pytest, lsscov
from lsscov._utils.mpi import choose_threads_per_rank
from mpi4py import MPI

comm = MPI.COMM_WORLD
def assert_covariance(result, values):
    assert result.n_mocks == len(values)
    np.testing.assert_allclose(result.covariance, np.cov(values.T), atol=1e-11)

paths = sorted(glob.glob(sys.argv[1]))[:3]
assert_covariance(lsscov.estimate(paths, comm=comm), lsscov.read_mocks(paths).values)
stack = np.random.default_rng(0).normal(size=(1001, 6))
assert_covariance(lsscov.estimate(stack, comm=comm), stack)
assert_covariance(lsscov.estimate(lsscov.MockSet(stack), comm=comm, part=(0, 2)), stack[:500])
own = lsscov.Accumulator()
for mock in stack[comm.rank - 1 :: 4] if comm.rank else ():
    own.update(mock)
assert_covariance(own.reduce(comm).estimate(), stack)
assert own.n_mocks < 300
for call, message in [
    (lambda: lsscov.estimate(stack + comm.rank, comm=comm), "different arrays"),
    (lambda: lsscov.estimate(iter(stack), comm=comm), "call its reduce"),
    (lambda: lsscov.Accumulator().update(stack).reduce(comm), "counted twice"),
    (lambda: lsscov.Accumulator().update(stack[:, : 1 + comm.rank]).reduce(comm), "same bins"),
    (lambda: lsscov.estimate("none_*", comm=comm), "no file matches"),
]:
    with pytest.raises((ValueError, OSError), match=message):
        call()
import os
assert comm.allreduce(choose_threads_per_rank(comm)) <= max(5, os.cpu_count())
print("done", flush=True)
"""


def test_more_ranks_than_files_arrays_and_accumulators(mock_files):
    run = run_ranks(5, "-m", "mpi4py", "-c", ON_EVERY_RANK, mock_files[0])
    assert run.stdout.count("done") == 5, run.stderr


def test_invalid_file_stops_every_process(mock_files, tmp_path, client):
    (tmp_path / "pk_29.txt").write_text("0.01 1 2\n0.03 1 2x\n")
    arguments = ["mocks", mock_files[0], "-o", tmp_path / "c.npz"]
    for run in (
        run_ranks(4, "-m", "lsscov", *arguments, "--mpi"),
        run_command(*arguments, "--scheduler", client.scheduler.address),
    ):
        assert run.returncode != 0
        assert run.stderr.count("pk_29.txt, line 2") == 1
        assert "Traceback" not in run.stderr
    assert not (tmp_path / "c.npz").exists()


def test_dask_arrays_and_stacks(client, rng, tmp_path):
    import dask.array

    values = rng.normal(size=(5000, 9))
    np.save(tmp_path / "stack.npy", values)
    chunked = dask.array.from_array(values, chunks=(700, 4))
    for source, options in [
        (chunked, {"client": client}),
        (chunked, {}),
        (tmp_path / "stack.npy", {"client": client}),
    ]:
        result = lsscov.estimate(source, x=np.arange(9), x_range=(2, 7), **options)
        assert compute_scaled_error(result.covariance, np.cov(values[:, 2:8].T)) < 1e-12
    values[4321, 3] = np.nan
    with pytest.raises(ValueError, match="row 4321 has nan in bin 3"):
        lsscov.estimate(dask.array.from_array(values, chunks=700), client=client)


def test_a_killed_worker_changes_nothing(client, rng):
    import dask.array

    def delay_block(block):
        time.sleep(0.1)
        return block

    values = rng.normal(size=(4000, 9))
    chunked = dask.array.from_array(values, chunks=(100, 9)).map_blocks(
        delay_block, meta=values[:0]
    )
    expected, workers = lsscov.estimate(chunked, client=client), client.run(os.getpid)
    kill_timer = threading.Timer(0.9, os.kill, (min(workers.values()), signal.SIGKILL))
    kill_timer.start()
    result = lsscov.estimate(chunked, client=client)
    assert not kill_timer.is_alive()
    assert min(workers.values()) not in client.run(os.getpid).values()
    assert np.array_equal(result.covariance, expected.covariance)
    assert compute_scaled_error(result.covariance, np.cov(values.T)) < 1e-12


def test_outlier_raises_or_is_dropped_on_every_backend(mock_files, tmp_path, client):
    pattern, values = mock_files
    np.savetxt(
        tmp_path / "pk_std.txt", np.loadtxt(tmp_path / "pk_1.txt") * [1, 0, 0], header="k P0 P2"
    )
    for index, run in enumerate([
        lambda *arguments: run_ranks(8, "-m", "lsscov", *arguments, "--mpi"),
        lambda *arguments: run_command(*arguments, "--scheduler", client.scheduler.address),
    ]):  # fmt: skip
        assert run("mocks", pattern).stderr.count("pk_std.txt is an extreme outlier") == 1
        run("mocks", pattern, "--outliers", "drop", "-o", tmp_path / f"{index}.npz")
        result = lsscov.load(tmp_path / f"{index}.npz")
        assert result.dropped == ["pk_std.txt"]
        assert compute_scaled_error(result.covariance, np.cov(values.T)) < 1e-12


def test_launch_without_mpi_flag_raises(mock_files):
    run = run_ranks(2, "-m", "lsscov", "mocks", mock_files[0])
    assert run.returncode != 0
    assert "2 tasks were launched" in run.stderr


def test_world_of_one_among_many_tasks_raises(mock_files, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "32")
    assert run_command("mocks", mock_files[0]).returncode == 0  # a batch script, not a job step
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert "Add --mpi" in run_failing_command("mocks", mock_files[0])
    assert "MPI's world has size 1" in run_failing_command("mocks", mock_files[0], "--mpi")


def test_dask_uses_workers_that_join_later(mock_files):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    options |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}, "silence_logs": 50}
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as late_client,
    ):
        submitted, submit = [], late_client.submit

        def record_submission(function, *arguments, **keywords):
            submitted.append(function.__name__)
            return submit(function, *arguments, **keywords)

        late_client.submit = record_submission
        threading.Timer(0.3, cluster.scale, [2]).start()
        result = lsscov.estimate(mock_files[0], client=late_client)
    assert submitted.count("_accumulate_ranges") >= 8
    assert compute_scaled_error(result.covariance, np.cov(mock_files[1].T)) < 1e-12
