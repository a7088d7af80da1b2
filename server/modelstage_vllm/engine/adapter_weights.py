"""An adapter's weights as numpy arrays, so that they can be judged without torch."""

import collections
import mmap
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

from modelstage.model.adapter_config import ADAPTER_WEIGHTS
from modelstage.model.headers import Tensor, header_length, parse_header
from modelstage.system.sizes import KIB

_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin", "adapter_model.pt")  # In the order that vLLM tries them.
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STORAGES = {"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}

Weights = dict[Tensor, Callable[[], Any]]
"""Each tensor, with a function that reads it. Only one at a time need be in memory."""


def read_weights(folder: Path) -> Weights:
    """A damaged pickle can raise anything."""
    path = next((folder / name for name in _FILES if (folder / name).exists()), folder / ADAPTER_WEIGHTS)
    if path.name != ADAPTER_WEIGHTS:
        saved = _Unpickler(zipfile.ZipFile(path)).load()
        return {Tensor(name, dtype, shape, 0, 0): read for name, (dtype, shape, read) in saved.items()}
    with path.open("rb") as file:
        length = header_length(file.read(KIB), path.stat().st_size, path.name)
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = parse_header(data[:length], len(data), path.name)
    return {each: _reader(each.dtype, each.shape, lambda: data, each.offset) for each in tensors}


def row_length(matrix: Any, axis: int) -> float:
    """The longest, which is the factor by which it enlarges a typical input. NaN if any weight is."""
    rows = matrix if axis else matrix.T
    return float(numpy.einsum("...i,...i->...", rows, rows).max()) ** 0.5


def _reader(
    dtype: str, shape: tuple[int, ...], data: Callable[[], Any], offset: int, strides: Any = None
) -> Callable[[], Any]:
    def read() -> Any:
        array = numpy.ndarray(shape, _NUMPY_TYPES[dtype], data(), offset, strides)
        if dtype == "BF16":  # The upper half of a float32.
            return numpy.left_shift(array, 16, dtype=numpy.uint32).view(numpy.float32)
        return array.astype(numpy.float32) if dtype == "F16" else array

    if dtype not in _NUMPY_TYPES:
        raise ValueError(f"it has a tensor of the type {dtype}, and vLLM cannot run a quantized adapter")
    return read


class _Unpickler(pickle.Unpickler):
    """For what torch.save writes of a dict of tensors. It imports and runs nothing that the file names."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(archive.open(index))
        self._read = lambda key: archive.read(index.removesuffix(".pkl") + f"/{key}")

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "OrderedDict": collections.OrderedDict,
            "_rebuild_tensor_v2": lambda *arguments: self._tensor(*arguments[:4]),
            "_rebuild_parameter": lambda tensor, *_: tensor,
        }
        if found := (known | _STORAGES).get(name):
            return found
        raise ValueError(f"it holds a {module}.{name}, which is no tensor of floats")

    def persistent_load(self, storage: Any) -> Any:
        return storage[1:3]

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any) -> Any:
        (dtype, key), shape = storage, tuple(shape)
        width = numpy.dtype(_NUMPY_TYPES[dtype]).itemsize
        steps = [stride * width for stride in strides]
        return dtype, shape, _reader(dtype, shape, lambda: self._read(key), offset * width, steps)
