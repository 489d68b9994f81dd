"""Runs a program with NumPy, with no compilation. Passes over many rows move to XLA once that repays."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
lazy from threadpoolctl import ThreadpoolController

from flatppl import program as P
from flatppl.executors.rows import Pass, passes_of
from flatppl.executors.shortcuts import with_fewer_steps
from flatppl.program import Kind, Node
from flatppl.program.interpreter import Interpreter
lazy from flatppl.executors.row_kernel import RowKernel, on_cpu

Backend = Literal["numpy", "jax"] | None

# Work is counted in elements that pass through one arithmetic operation, about 0.4 ns each.
_CHEAP = (P.add, P.sub, P.mul, P.neg, P.square, P.maximum, P.minimum, P.where, P.less, P.less_equal, P.equal)
_WORK_OF_FUNCTION, _WORK_OF_CALL = 12, 2500
_WORK_OF_COMPILING, _WORK_OF_IMPORTING_JAX = 8e8, 15e8
_CHUNK_ELEMENTS, _MOST_CHUNK_ROWS = 2**17, 2**13
_FEWEST_SLAB_ROWS = 256


# Once glibc has seen a block of this size freed, it keeps up to twice as much for reuse (see `man mallopt`). Otherwise
# it returns a program's temporary arrays to the system after each run, and fetching them again can double the time.
np.empty(2**24, np.uint8)


def work_of(outputs: Sequence[Node], per_call: float = _WORK_OF_CALL) -> float:
    """An estimate of what one run costs in NumPy. It counts operations, so it is the same on every machine."""
    work = 0.0
    for node in P.ancestors(outputs):
        if isinstance(node.op, P.Elementwise):
            work += node.size * (1 if node.op in _CHEAP else 2 if node.op is P.div else _WORK_OF_FUNCTION)
        elif isinstance(node.op, P.Matmul | P.Gram):
            work += node.size * node.args[0].shape[-1] / 4
        elif isinstance(node.op, P.Scan):
            work += node.shape[0] * work_of(node.op.body.outputs, per_call)
        elif node.args and not isinstance(node.op, P.Reshape | P.Transpose | P.Broadcast):
            work += node.size if isinstance(node.op, P.Take) else max(node.size, node.args[0].size)
        work += per_call * bool(node.args) * (1 if node.shape else 0.2)
    return work


def repays_compiling(work: float) -> bool:
    return work > _WORK_OF_COMPILING + _WORK_OF_IMPORTING_JAX * ("jax" not in sys.modules)


@cache
def has_accelerator() -> bool:
    """JAX is imported to find out only if a plug-in for a device is installed."""
    return find_spec("jax_plugins") is not None and not on_cpu()


def _interpreter(inputs: Sequence[Node], outputs: Sequence[Node]) -> Interpreter:
    return Interpreter(inputs, with_fewer_steps(outputs))


def core_count() -> int:
    return os.process_cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by the process, since the threads of a pool do not survive a fork."""
    return ThreadPoolExecutor(core_count(), thread_name_prefix="flatppl-rows")


@cache
def _blas(has_scipy: bool) -> Any:
    """SciPy brings a BLAS of its own, so the libraries are looked for again once that is loaded."""
    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """On small matrices and chunks BLAS's own threads cost more than they give."""
    with _blas("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"):
        yield


def in_parallel(function: Callable[[int], Any], count: int) -> list[Any]:
    def quietly(index: int) -> Any:
        with np.errstate(all="ignore"):
            return function(index)

    others = [_pool(os.getpid()).submit(quietly, index) for index in range(1, count)]
    return [function(0), *(other.result() for other in others)]


class _Loop(P.Op):
    """Runs a `Pass`. Its arguments are the columns and then the shared values; its result is all the sums, joined."""

    def __init__(self, rows: Pass, owner: HostProgram) -> None:
        self.rows, self.owner = rows, owner
        elements = _CHUNK_ELEMENTS // (4 if rows.is_elementwise else 1)  # many arrays have to stay in the cache
        self.step = min(rows.length, _MOST_CHUNK_ROWS, max(128, elements // rows.widest_row))
        # Threads help where the time goes into long library calls, during which the interpreter is free.
        self.threads = 1 if rows.is_elementwise else core_count()
        if rows.is_elementwise and rows.widest_row == 1 and rows.length >= 4 * elements:
            self.step, self.threads = elements, min(2, core_count())  # more would queue for the interpreter
        self.work = work_of(rows.body(self.step).outputs, 0) * rows.length / self.step
        self.spent = 0.0
        self._programs: dict[int, Interpreter] = {}
        self._on_device: dict[tuple[int, int], Any] = {}

    def numpy(self, node: Node) -> Callable[..., Any]:
        return self._run

    def _run(self, *args: Any) -> Any:
        columns, shared = args[: len(self.rows.columns)], args[len(self.rows.columns) :]
        backend, expected = self.owner.backend, self.owner.expected_runs * self.work
        wanted = backend == "jax" or (backend is None and repays_compiling(max(self.spent, expected, self.work * 3)))
        if wanted and (self.rows.is_elementwise or has_accelerator()):  # on a CPU, BLAS is faster at matrices
            self.spent = float("inf")
            return self._with_xla(columns, shared)
        self.spent += self.work
        starts = range(0, self.rows.length, self.step)
        threads = min(self.threads, len(starts))
        if threads == 1:
            return np.sum([self._chunk(columns, shared, start, start + self.step) for start in starts], axis=0)
        with single_threaded_blas():
            shares = in_parallel(
                lambda k: [self._chunk(columns, shared, s, s + self.step) for s in starts[k::threads]], threads
            )
        return np.sum([shares[index % threads][index // threads] for index in range(len(starts))], axis=0)

    def _chunk(self, columns: Sequence[Any], shared: Sequence[Any], start: int, stop: int) -> Any:
        length = min(stop, self.rows.length) - start
        if length not in self._programs:
            body = self.rows.body(length)
            self._programs[length] = _interpreter(body.inputs, [P.concatenate([P.flatten(x) for x in body.outputs])])
        return self._programs[length].run(*self.rows.chunk(columns, start, stop), *shared)[0]

    @cached_property
    def _kernel(self) -> tuple[Any, int]:
        """The kernel, and the number of equal slabs of rows that it is run on at once."""
        slabs = min(core_count(), self.rows.length // _FEWEST_SLAB_ROWS) if on_cpu() else 1
        return RowKernel(self.rows.body(self.rows.length // max(1, slabs))), max(1, slabs)

    def _with_xla(self, columns: Sequence[Any], shared: Sequence[Any]) -> Any:
        kernel, slabs = self._kernel
        size = self.rows.length // slabs

        def slab(index: int) -> Any:
            arrays = self.rows.chunk(columns, index * size, (index + 1) * size)
            for position, (node, _) in enumerate(self.rows.columns):
                if node.value is not None:  # bound data are copied to the device once
                    if (position, index) not in self._on_device:
                        self._on_device[position, index] = kernel.to_device(arrays[position])
                    arrays[position] = self._on_device[position, index]
            return kernel(*arrays, *shared)

        parts = in_parallel(slab, slabs)
        if slabs * size < self.rows.length:
            parts.append(self._chunk(columns, shared, slabs * size, self.rows.length))
        return np.sum(parts, axis=0)


class HostProgram:
    """`outputs` as a function of NumPy arrays. `backend` says who runs the passes over many rows."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], backend: Backend = None) -> None:
        self.backend = backend
        #: How many runs the caller knows to be ahead, which counts towards compiling.
        self.expected_runs = 0
        self.loops: list[_Loop] = []
        fused: dict[Node, Node] = {}
        for rows in passes_of(outputs):
            self.loops.append(loop := _Loop(rows, self))
            args = P.substitute([*(column for column, _ in rows.columns), *rows.shared], fused)
            joined = P.make(loop, args, (sum(node.size for node in rows.sums),), Kind.REAL, fold=False)
            fused.update(zip(rows.sums, P.unpack(joined, [node.shape for node in rows.sums]), strict=True))
        self._interpreter = _interpreter(inputs, P.substitute(outputs, fused))

    def __call__(self, *inputs: Any) -> list[Any]:
        with np.errstate(all="ignore"):
            return self._interpreter.run(*inputs)
