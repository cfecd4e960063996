"""The three ways in which this package hands code to Numba."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, register_jitable

from splitserve.backends.cpu.host import FEATURES
from splitserve.engine import batch

Function = TypeVar("Function", bound=Callable[..., Any])
Builder = Any  # an llvmlite IRBuilder
Value = Any  # an llvmlite value

# Kernels never allocate, so they go without reference counts.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Python that is compiled into the kernels that call it."""
    register_jitable(**_OPTIONS)(function)
    return function


def primitive(signature: Any, name: object = None) -> Callable[[Any], Callable[..., Any]]:
    """A function `(builder, *arguments)` that emits LLVM IR. Kernels call it without `builder`.

    Given `name`, an operator, it defines that operator for the signature's types.
    """

    def register(emit: Callable[..., Value]) -> Callable[..., Any]:
        def lower(context: Any, builder: Builder, _: Any, arguments: list[Value]) -> Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        key = name or emit
        template = type("Template", (ConcreteTemplate,), {"key": key, "cases": [signature]})
        infer_global(key, numba.types.Function(template))
        lower_builtin(key, *signature.args)(lower)
        return emit

    return register


def entry_point(function: Callable[..., None]) -> Any:
    """A kernel that Python calls. It releases the GIL, and is cached on disk.

    Numba names the cache's files after the function and watches only the function's own file.
    With every source and the CPU in that name, no process can load or overwrite another build.
    """
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(batch.__file__)]
    sources = [path.read_bytes() for path in files]
    target = f"{numba.__version__} {numba.config.CPU_NAME} {FEATURES}".encode()
    function.__qualname__ += "_" + hashlib.sha256(b"".join([target, *sources])).hexdigest()[:16]
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # neither the package nor the home is writable
        compiled.enable_caching()
    return compiled
