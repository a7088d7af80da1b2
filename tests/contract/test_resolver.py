"""What `serve --adapters` assumes of vLLM's API server and workers. No engine runs behind them here."""

import argparse
import asyncio
import contextlib
import importlib
import inspect
import os
import re
import shutil
import types
from pathlib import Path
from unittest import mock

import pytest

from modelstage import stage
from modelstage.policy import Policy
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_source
from modelstage_vllm.adapters.finder import RESERVED_NAMES
from modelstage_vllm.adapters.settings import AdapterSettings
from testbed import models
from testbed.checkpoints import inside, write_files

pytestmark = [pytest.mark.contract, pytest.mark.engine]

RUNTIME_LORA = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def settings(tmp_path):
    source = write_files(inside("dora", models.lora(use_dora=True)), tmp_path / "private adapters")
    write_files(models.lora() | {"adapter_model.safetensors": b"cut"}, source / "cut")
    write_files({"adapter_config.json": b"{}"}, source / "partial")
    write_files({"notes.json": b"{}"}, source / "notes")
    return AdapterSettings(
        source=parse_source(source),
        connection=None,
        timeout=60,
        policy=Policy(),
        size=10**6,
        folder=str(tmp_path),
        model=str(stage(models.llama(), tmp_path / "base").path),
        max_rank=16,
        worker_extension="argparse.Namespace",
    )


def application(*flags):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.entrypoints.launchers.app import build_app
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return build_app(make_arg_parser(FlexibleArgumentParser()).parse_args(["model", *flags]), ("generate",))


def routes():
    return {route.path for route in application().routes}


def test_the_routes_that_load_any_path_exist_only_if_the_variable_is_set_before_the_server_is_built():
    from modelstage_vllm.adapters.middleware import allow_resolvers

    closed = routes()
    allow_resolvers()
    opened = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/adapters", "/adapters/{adapter_name}"}
    assert routes() - closed == opened


def test_vllm_asks_our_resolver_passes_its_refusal_on_and_keeps_nothing_of_an_unknown_name(settings):
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.models.protocol import BaseModelPath
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels
    from vllm.entrypoints.serve import create_error_response
    from vllm.entrypoints.serve.engine.serving import BaseServing
    from vllm.exceptions import VLLMError
    from vllm.lora.resolver import LoRAResolverRegistry

    from modelstage_vllm.adapters.api_server import ApiServer
    from modelstage_vllm.adapters.middleware import allow_resolvers
    from modelstage_vllm.adapters.on_demand import OnDemand
    from modelstage_vllm.adapters.resolver import AdapterResolver

    config = types.SimpleNamespace(model="base")
    no_engine = types.SimpleNamespace(model_config=config, renderer=None, input_processor=None)
    LoRAResolverRegistry.register_resolver("ours", resolver := AdapterResolver())
    listed = OpenAIServingModels(no_engine, [BaseModelPath("base", "base")])
    del LoRAResolverRegistry.resolvers["ours"]
    server = ApiServer(types.SimpleNamespace(openai_serving_models=listed, engine_client=no_engine))

    async def answer(name):
        try:
            request = CompletionRequest(model=name, prompt="a")
            return (await BaseServing(listed, config)._check_model(request)).error
        except VLLMError as error:
            return create_error_response(error).error

    async def main():
        resolver.adapters = OnDemand(settings, server, Progress())
        assert RUNTIME_LORA not in os.environ
        assert (await answer("dora")).code == 404
        allow_resolvers()
        asking = asyncio.create_task(answer("dora"))
        await asyncio.sleep(0)
        server.drop_unused_locks()
        assert server.is_resolving("dora")
        assert ((refusal := await asking).code, "DoRA" in refusal.message) == (400, True)
        for name in ("cut", "partial", "notes"):
            refusal = await answer(name)
            assert (refusal.code, f"'{name}'" in refusal.message) == (400, True)
            assert not re.search("private|adapters|/", refusal.message)

        assert {(await answer(f"name-{number}")).code for number in range(1000)} == {404}
        assert listed.lora_id_counter.value < 100
        async with asyncio.timeout(30):
            while listed.lora_resolver_lock:
                await asyncio.sleep(0.1)
        await resolver.adapters.close()

    asyncio.run(main())


def test_a_request_under_way_keeps_its_copy_and_no_later_one_gets_that(settings, monkeypatch):
    from fastapi import HTTPException
    from vllm.entrypoints.openai.models.protocol import BaseModelPath
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels

    from modelstage_vllm.adapters import on_demand
    from modelstage_vllm.adapters.api_server import ApiServer
    from modelstage_vllm.adapters.resolver import AdapterResolver

    monkeypatch.setattr(on_demand, "_TRUSTED_SECONDS", 0)  # As after a long idle time.
    engine = mock.AsyncMock(output_processor=types.SimpleNamespace(request_states={}))
    engine.collective_rpc.return_value = [(None, [], True)]
    listed = OpenAIServingModels(engine, [BaseModelPath("base", "base")])
    listed.lora_resolvers = [resolver := AdapterResolver()]
    server = ApiServer(types.SimpleNamespace(openai_serving_models=listed, engine_client=engine))
    folder, old, new = settings.source.path / "sql", models.lora(), models.lora(seed=1)

    async def receive():
        return {"type": "http.request", "body": b'{"model": "sql"}'}

    @contextlib.asynccontextmanager
    async def request():
        with resolver.adapters.usage.watching({"headers": []}, receive) as watched:
            await watched()
            yield Path((await listed.resolve_lora("sql")).lora_path, WEIGHTS)

    async def answer():
        try:
            async with request() as path:
                return path.read_bytes()
        except HTTPException as error:
            return error.status_code

    async def main():
        resolver.adapters = on_demand.OnDemand(settings, server, Progress())
        write_files(old, folder)
        async with request() as path:
            write_files(new, folder)
            with monkeypatch.context() as impatient:
                impatient.setattr(on_demand, "_REPLACE_SECONDS", 1.5)
                assert await answer() == 503
            later = asyncio.create_task(answer())
            assert path.read_bytes() == old[WEIGHTS]
        assert await later == new[WEIGHTS]
        async with request() as path:
            shutil.rmtree(folder)
            assert (await answer(), path.read_bytes()) == (404, new[WEIGHTS])
        await resolver.adapters.close()

    asyncio.run(main())


def test_the_engine_has_what_an_eviction_asks_of_it():
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

    assert all(map(inspect.iscoroutinefunction, (AsyncLLM.remove_lora, AsyncLLM.list_loras)))
    assert "args" in inspect.signature(AsyncLLM.collective_rpc).parameters
    for owner, attribute in (
        (AsyncLLM, "output_processor"),
        (OutputProcessor, "request_states"),
        (RequestState, "lora_name"),
        (OpenAIServingResponses, "background_tasks"),
    ):
        assert attribute in owner.__init__.__code__.co_names


def test_our_extension_fits_vllms_worker_beside_the_users(settings, setenv):
    from vllm.v1.worker.gpu_worker import Worker

    setenv(settings.hand_over())
    extension = importlib.reload(importlib.import_module("modelstage_vllm.adapters.worker")).Extension
    assert issubclass(extension, argparse.Namespace)
    assert {"add_lora", "remove_lora"} <= set(dir(Worker))
    assert not hasattr(Worker, "modelstage_try_adapter")


def test_a_trial_that_cannot_look_at_the_adapter_fails(settings, setenv):
    setenv(settings.hand_over())
    trial = importlib.import_module("modelstage_vllm.adapters.worker").AdapterTrial.modelstage_try_adapter
    unknown_worker = types.SimpleNamespace(add_lora=bool, remove_lora=bool)
    assert trial(unknown_worker, "sql", "/sql")[0].startswith("AttributeError")


@pytest.mark.parametrize(("header", "allowed"), [(b"Bearer b", True), (b"Bearer c", False), (b"", False)])
def test_we_know_whether_a_client_has_the_key_on_any_route(header, allowed):
    from modelstage_vllm.adapters.middleware import _has_key

    scope = {"type": "http", "path": "/tokenize", "headers": [(b"authorization", header)]}
    assert _has_key(scope | {"app": application("--api-key", "a", "b")}) == allowed
    assert _has_key(scope | {"app": application()})


def test_a_worker_can_tell_which_layers_an_adapter_changes():
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    assert "lora_manager" in LoRAModelRunnerMixin.add_lora.__code__.co_names
    assert "_adapter_manager" in WorkerLoRAManager.add_adapter.__code__.co_names
    assert {"modules", "_get_lora_layer_weights"} <= set(LoRAModelManager.activate_adapter.__code__.co_names)
    assert callable(LoRAModelManager.get_adapter)
    assert "packed_modules" in LoRAModelManager.__init__.__code__.co_names
    assert not LoRAModel(1, 8, {}).modules_to_save


def test_we_reserve_each_name_that_vllm_would_apply_to_other_requests():
    from vllm.entrypoints.serve.engine.serving import BaseServing

    try:
        from vllm.renderers.chat_utils.chat_message import MM_PARSER_MAP
    except ImportError:  # vLLM 0.32
        from vllm.renderers.chat_utils import MM_PARSER_MAP

    request = types.SimpleNamespace(messages=[{"content": [{"type": kind} for kind in MM_PARSER_MAP]}])
    assert "text" in (names := BaseServing(None, None)._get_message_types(request))
    assert names <= RESERVED_NAMES
