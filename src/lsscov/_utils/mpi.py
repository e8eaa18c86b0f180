"""Collective MPI operations that cannot hang when one rank fails."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._typing import Floats
from .moments import Moments
from .resources import get_cpu_limit
from .threads import get_thread_count
from .validation import import_optional

_MESSAGE_VALUES = 1 << 27  # older MPI libraries count in 32 bits
# The number of tasks in a launch: MPICH and Intel MPI, Open MPI, MVAPICH, and Slurm's srun.
_TASK_COUNT_VARIABLES = (
    "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS",
)  # fmt: skip


def get_launched_task_count() -> int:
    """Return the number of tasks that mpiexec or srun started with this process, or 1."""
    values = (os.environ.get(name, "") for name in _TASK_COUNT_VARIABLES)
    count = next((int(value) for value in values if value.isdecimal()), 0)
    # In a batch script, SLURM_NTASKS is set too; only a job step has a small step number.
    step, task_count = os.environ.get("SLURM_STEP_ID", ""), os.environ.get("SLURM_NTASKS", "")
    if not count and step.isdecimal() and int(step) < 2**31 and task_count.isdecimal():
        count = int(task_count)
    return max(count, 1)


def run_collectively[T](comm: Any, step: Callable[[], T]) -> T:
    """Run `step` on this rank. If it fails on any rank, every rank raises the first error."""
    failure: BaseException | None = None
    try:
        result = step()
    except (Exception, KeyboardInterrupt) as error:
        failure = error
    picklable = failure
    if failure is not None and not isinstance(failure, ValueError | OSError | KeyboardInterrupt):
        picklable = RuntimeError(f"rank {comm.rank} failed with {failure!r}")
    for rank, first in enumerate(comm.allgather(picklable)):
        if first is not None:
            raise failure if failure is not None and rank == comm.rank else first
    return result


@contextmanager
def duplicate_communicator(comm: Any) -> Iterator[Any]:
    """Yield a copy of `comm`, so that our messages cannot be confused with the caller's."""
    if not hasattr(comm, "Dup"):
        raise ValueError(f"comm is a {type(comm).__name__}; give one such as MPI.COMM_WORLD.")
    task_count = get_launched_task_count()
    if task_count > 1 and import_optional("mpi4py.MPI", "MPI").COMM_WORLD.size == 1:
        raise ValueError(
            f"{task_count} tasks were launched, but MPI's world has size 1, so each would do the "
            "whole job. Build mpi4py against the launcher's MPI library, or give srun its --mpi "
            "option, such as pmix."
        )
    duplicate = comm.Dup()
    try:
        yield duplicate
    finally:
        duplicate.Free()


def choose_threads_per_rank(comm: Any) -> int:
    """Return this rank's fraction of the CPUs that it shares with other ranks on its node."""
    node = comm.Split_type(import_optional("mpi4py.MPI", "MPI").COMM_TYPE_SHARED)
    cpus = set(range(os.process_cpu_count() or 1))
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    rank_count = sum(bool(cpus & other) for other in node.allgather(cpus))
    node.Free()
    return max(1, min(get_thread_count(None), get_cpu_limit(len(cpus)) // rank_count))


def reduce_moments[T](
    comm: Any,
    get_own: Callable[[], tuple[Moments | None, T]],
    merge: Callable[[Moments | None, T], None],
) -> None:
    """Merge every rank's moments and metadata into rank 0, along a binary tree in rank order."""
    step = 1
    while step < comm.size:
        if comm.rank % (2 * step):
            moments, metadata = get_own()
            comm.send((_pack_header(moments), metadata), comm.rank - step)
            for chunk in _split_products(moments):
                comm.Send(chunk, comm.rank - step)
            return
        if comm.rank + step < comm.size:
            header, metadata = comm.recv(source=comm.rank + step)
            moments = _unpack_header(header)
            for chunk in _split_products(moments):
                comm.Recv(chunk, comm.rank + step)
            merge(moments, metadata)
            del moments
        step *= 2


def broadcast_moments[T](
    comm: Any, moments: Moments | None, metadata: T
) -> tuple[Moments | None, T]:
    """Return rank 0's moments and metadata on every rank."""
    header, shared = comm.bcast(None if comm.rank else (_pack_header(moments), metadata))
    moments = _unpack_header(header) if comm.rank else moments
    for chunk in _split_products(moments):
        comm.Bcast(chunk)
    return moments, shared


def _pack_header(moments: Moments | None) -> tuple[Floats, Floats, float] | None:
    """Return all but the matrix, which is sent without the copy that pickling makes."""
    return None if moments is None else (moments.origin, moments.offset, moments.weight)


def _unpack_header(header: tuple[Floats, Floats, float] | None) -> Moments | None:
    if header is None:
        return None
    moments = Moments(header[0])
    moments.offset, moments.weight = header[1:]
    return moments


def _split_products(moments: Moments | None) -> list[Floats]:
    if moments is None:
        return []
    flat = moments.products.reshape(-1)
    return [flat[start : start + _MESSAGE_VALUES] for start in range(0, len(flat), _MESSAGE_VALUES)]
