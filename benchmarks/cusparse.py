"""cuSPARSE called directly, with descriptors, buffer and preprocessing made beforehand: the peer at its best."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

# From cusparse.h and library_types.h.
SUCCESS, NOT_SUPPORTED = 0, 10
VALUE_TYPES = {torch.float32: c_int(0), torch.float16: c_int(2), torch.bfloat16: c_int(14)}
INDEX_TYPES = {torch.int32: c_int(2), torch.int64: c_int(3)}
BASE_ZERO, ORDER_ROW, NON_TRANSPOSE, TO_DENSE_DEFAULT = c_int(0), c_int(2), c_int(0), c_int(0)
ALGORITHMS = {"SpMM 2": c_int(6), "SpMM 3": c_int(12), "SpMM 1": c_int(4), "SpMV 1": c_int(2), "SpMV 2": c_int(3)}
ONE, ZERO = c_float(1), c_float(0)

Call = Callable[[], object]


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that torch has loaded."""
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    library = ctypes.CDLL(next((path for path in mapped if "/libcusparse.so" in path), "libcusparse.so.12"))
    library.cusparseGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: object, tolerated: int = SUCCESS) -> None:
    """Every argument must be a ctypes value: a bare int would be cut to 32 bits."""
    status = getattr(_library(), f"cusparse{name}")(*args)
    if status not in (SUCCESS, tolerated):
        raise RuntimeError(f"cusparse{name}: {_library().cusparseGetErrorString(c_int(status)).decode()}")


def _bind(name: str, *args: object) -> Call:
    """Makes the call once, checked, and returns it with nothing around it."""
    _call(name, *args)
    return functools.partial(getattr(_library(), f"cusparse{name}"), *args)


@functools.cache
def _handle() -> c_void_p:
    """A handle on the default stream, which is torch's too."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


def _pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _describe(cleanup: ExitStack, create: str, destroy: str, *args: object) -> c_void_p:
    descriptor = c_void_p()
    _call(create, byref(descriptor), *args)
    cleanup.callback(_call, destroy, descriptor)
    return descriptor


def _csr(cleanup: ExitStack, a: Tensor) -> c_void_p:
    sizes = map(c_int64, (*a.shape, a.values().numel()))
    arrays = map(_pointer, (a.crow_indices(), a.col_indices(), a.values()))
    index = INDEX_TYPES[a.col_indices().dtype]
    kinds = (index, index, BASE_ZERO, VALUE_TYPES[a.dtype])
    return _describe(cleanup, "CreateCsr", "DestroySpMat", *sizes, *arrays, *kinds)


def _matrix(cleanup: ExitStack, x: Tensor) -> c_void_p:
    sizes = map(c_int64, (*x.shape, x.shape[1]))
    return _describe(cleanup, "CreateDnMat", "DestroyDnMat", *sizes, _pointer(x), VALUE_TYPES[x.dtype], ORDER_ROW)


def _vector(cleanup: ExitStack, x: Tensor) -> c_void_p:
    return _describe(cleanup, "CreateDnVec", "DestroyDnVec", c_int64(x.numel()), _pointer(x), VALUE_TYPES[x.dtype])


def _workspace(name: str, args: tuple[object, ...], device: torch.device) -> Tensor:
    size = c_size_t()
    _call(f"{name}_bufferSize", *args, byref(size))
    return torch.empty(max(size.value, 16), dtype=torch.uint8, device=device)


@contextmanager
def to_dense(a: Tensor, out: Tensor) -> Iterator[Call]:
    """A call that writes `a` to contiguous `out`. It has run once, and is valid inside the block."""
    with ExitStack() as cleanup:
        args = (_handle(), _csr(cleanup, a), _matrix(cleanup, out), TO_DENSE_DEFAULT)
        workspace = _workspace("SparseToDense", args, a.device)
        yield _bind("SparseToDense", *args, _pointer(workspace))


def algorithms(width: int) -> list[str]:
    return [name for name in ALGORITHMS if width == 1 or name.startswith("SpMM")]


@contextmanager
def product(a: Tensor, b: Tensor, out: Tensor, algorithm: str) -> Iterator[Call]:
    """A call that writes `a @ b` to `out`, both contiguous. It has run once, and is valid inside the block."""
    name = algorithm.split()[0]
    dense, operations = (_matrix, 2) if name == "SpMM" else (_vector, 1)
    with ExitStack() as cleanup:
        operands = (byref(ONE), _csr(cleanup, a), dense(cleanup, b), byref(ZERO), dense(cleanup, out))
        args = (_handle(), *[NON_TRANSPOSE] * operations, *operands, VALUE_TYPES[torch.float32], ALGORITHMS[algorithm])
        workspace = _workspace(name, args, a.device)
        _call(f"{name}_preprocess", *args, _pointer(workspace), tolerated=NOT_SUPPORTED)
        yield _bind(name, *args, _pointer(workspace))
