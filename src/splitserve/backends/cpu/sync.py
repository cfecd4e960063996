"""Counters that threads share, and waiting on them without the GIL."""

import time

from llvmlite import ir
from numba import int64, void
from numba.core import cgutils

from splitserve.backends.cpu.host import IS_X86
from splitserve.backends.cpu.jit import Builder, Value, kernel, primitive
from splitserve.backends.cpu.simd import I32, I64, call, pointer

_SPIN_NS, _YIELD_NS = 20_000, 300_000


@primitive(int64(int64, int64))
def fetch_add(builder: Builder, counter: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", pointer(builder, I64, counter), amount, "acq_rel")


@primitive(int64(int64))
def peek(builder: Builder, counter: Value) -> Value:
    return builder.load_atomic(pointer(builder, I64, counter), "acquire", 8)


@primitive(int64())
def clock_ns(builder: Builder) -> Value:
    timespec = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@primitive(void())
def _pause(builder: Builder) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(void())
def _yield(builder: Builder) -> None:
    call(builder, "sched_yield", I32)


@primitive(void())
def _nap(builder: Builder) -> None:
    call(builder, "usleep", I32, I32(20))


@kernel
def wait_for(counter: int, count: int) -> None:
    """A long wait means that a task's thread has lost its core, so it is offered this one."""
    if peek(counter) >= count:
        return
    began_ns = clock_ns()
    while peek(counter) < count:
        waited_ns = clock_ns() - began_ns
        if waited_ns < _SPIN_NS:
            _pause()
        elif waited_ns < _YIELD_NS:
            _yield()
        else:
            _nap()
