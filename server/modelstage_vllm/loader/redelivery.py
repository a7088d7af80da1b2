"""Lets a model take a tensor a second time, where the first was damaged, or refuses if it cannot."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from modelstage.errors import ModelstageError
from modelstage.integrity.evidence import RESTART


class Redelivery:
    """Most models copy a tensor into its parameter, so a second one replaces the first.

    Others keep it for later, or have quantized it by now and ignore a second. So the model must be seen to
    write, while it has the tensor, to memory that was its own before the load began. Without a model, as for
    a reload, every second delivery is refused.
    """

    def __init__(self, model: Any = None) -> None:
        tensors = itertools.chain(model.parameters(), model.buffers()) if model else ()
        self._own = {_address(tensor) for tensor in tensors} - {0}
        self._refusal: ModelstageError | None = None

    @contextlib.contextmanager
    def of(self, name: str, damage: ModelstageError) -> Iterator[None]:
        problem = f"{damage.problem} vLLM had received {name} already, and could not take it again."
        self._refusal = refusal = damage.replace(problem, RESTART)
        if not self._own:
            raise refusal
        with _Writes() as writes:
            yield
        if not writes.addresses & self._own:
            raise refusal
        self._refusal = None

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Around the whole load: what a model raises over a tensor that it did not expect is our failure."""
        try:
            yield
        except Exception:
            if self._refusal:
                raise self._refusal from None
            raise


class _Writes(TorchDispatchMode):  # type: ignore[misc]
    """Notes the memory that this thread changes in place."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and args:
            self.addresses.add(_address(args[0]))
        return func(*args, **(kwargs or {}))


def _address(tensor: Any) -> int:
    """0 for one without memory of its own, such as a meta tensor or a quantized wrapper."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (AttributeError, RuntimeError):
        return 0
