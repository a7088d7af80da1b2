"""Follows a tensor's name down a model as vLLM's `AutoWeightsLoader` will, to see whether it is dropped.

A mapper's None or a switched-off tower proves nothing by itself: some models rename or take tensors before
either applies. So a name is followed only through modules whose source shows that they pass all of them on.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, Literal

from vllm.model_executor.models.utils import StageMissingLayer

Route = Literal["mapped", "unmapped", "unknown"]

_MAPPER = r"self\.hf_to_vllm_mapper"
_LOADER = r"AutoWeightsLoader\(self(?:, ignore_unexpected_\w+=[^()\n]*)?\)"
_HANDS_ON = re.compile(
    rf"(?:loader = {_LOADER}\n(?:return |\w+ = )loader|return {_LOADER})\.load_weights\("
    rf"(?:weights|(?P<mapped>weights, mapper={_MAPPER}|{_MAPPER}\.apply\(weights\)))\)$",
    re.MULTILINE,
)


def dropped_by(model: Any) -> Callable[[str], bool]:
    def dropped(name: str) -> bool:
        module = model
        while module is not None:
            if isinstance(module, StageMissingLayer):
                return True
            if (route := route_of(module.__class__)) == "unknown":
                return False
            if route == "mapped" and (mapper := module.hf_to_vllm_mapper):
                if getattr(mapper, "weights_transforms", None):  # They see every tensor first.
                    return False
                if (mapped := mapper.map_name(name)) is None:
                    return True
                name = mapped
            child, _, name = name.partition(".")
            module = module._modules.get(child)
        return False

    return dropped


@functools.cache
def route_of(kind: Any) -> Route:
    """How the modules of this class pass tensors on to their children."""
    if not hasattr(kind, "load_weights"):
        return "unmapped"
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(kind.load_weights))).body
    except (OSError, SyntaxError, TypeError, ValueError):
        return "unknown"
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return "unknown"
    uses = sum(isinstance(node, ast.Name) and node.id == "weights" for node in ast.walk(function))
    # Nested statements stay indented, so only a call that always runs is found.
    text = "\n" + "\n".join(map(ast.unparse, function.body))
    call = _HANDS_ON.search(text)
    if uses != 1 or not call or text[call.start() - 1] != "\n":
        return "unknown"
    if re.search(r"self\.[\w.]+ \|?= |self\.\w+\(", text[: call.start()]):  # It may change itself first.
        return "unknown"
    return "mapped" if call["mapped"] else "unmapped"
