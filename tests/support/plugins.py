"""Somebody else's vLLM plugin, installed for one test."""

import textwrap
from pathlib import Path

from testbed.checkpoints import write_files


def plugin(folder: Path, register: str, **modules: str) -> dict[str, str]:
    """The variables with which vLLM runs the statements `register`, and can import the `modules`."""
    modules["their_plugin"] = "def register():\n" + textwrap.indent(textwrap.dedent(register), "    ")
    files = {f"{name}.py": textwrap.dedent(source) for name, source in modules.items()} | {
        "theirs-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: theirs\nVersion: 1\n",
        "theirs-1.dist-info/entry_points.txt": "[vllm.general_plugins]\ntheirs = their_plugin:register\n",
    }
    write_files({path: text.encode() for path, text in files.items()}, folder)
    return {"PYTHONPATH": str(folder)}


def model_plugin(folder: Path, architecture: str, on_import: str = "") -> dict[str, str]:
    """It registers a Llama lazily under this name, in a module that runs `on_import`."""
    register = f"""
        from vllm import ModelRegistry
        ModelRegistry.register_model({architecture!r}, "their_model:TheirLlama")
    """
    source = f"""
        from vllm.model_executor.models.llama import LlamaForCausalLM
        {on_import}
        class TheirLlama(LlamaForCausalLM):
            pass
    """
    return plugin(folder, register, their_model=source)
