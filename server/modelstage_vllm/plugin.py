"""The `vllm.general_plugins` entry point. vLLM calls it in each of its processes, perhaps twice."""

import atexit
import functools
import os
import secrets
import shutil
import tempfile
from pathlib import Path

from prometheus_client import REGISTRY
from vllm.model_executor.model_loader import register_model_loader

from modelstage.options import variable_of
from modelstage.status.metrics import StatusCollector
from modelstage.status.records import read_records
from modelstage.system.environment import variable
from modelstage_vllm.adapters import settings
from modelstage_vllm.boot.steps import listen_for_errors
from modelstage_vllm.engine import channel
from modelstage_vllm.engine.names import LOAD_FORMAT, PLUGIN
from modelstage_vllm.loader.load_format import ModelstageLoader


@functools.cache
def register() -> None:
    register_model_loader(LOAD_FORMAT)(ModelstageLoader)
    name = variable_of("state_dir")
    if not variable(name):
        os.environ[name] = str(_private_state_dir())
    REGISTRY.register(StatusCollector(lambda: read_records(Path(variable(name) or os.devnull))))
    if variable(channel.VARIABLE):  # Without the fast boot, this is the first of our code to run.
        listen_for_errors()
    if settings.VARIABLE in os.environ:
        from vllm.lora.resolver import LoRAResolverRegistry

        from modelstage_vllm.adapters.resolver import AdapterResolver

        LoRAResolverRegistry.register_resolver(PLUGIN, AdapterResolver())


def _private_state_dir() -> Path:
    """Workers inherit the name, so their progress reaches /metrics. Only a load that is ours creates it."""
    try:
        folder = Path(tempfile.gettempdir()) / f"modelstage-state-{secrets.token_hex(8)}"
    except FileNotFoundError:
        return Path(os.devnull)
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # A forked child inherits this hook.
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return folder
