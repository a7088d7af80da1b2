"""`serve --adapters` with a real engine. tests/server/adapters has all that needs none."""

import contextlib
import itertools
import json
import random
import re
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from testbed import faults, models
from testbed.engine import START_TIMEOUT, ask, engine_environment, engine_flags
from testbed.process import free_port, http, modelstage, start_modelstage, wait_for_http, wait_until

pytestmark = pytest.mark.engine

SQUARE = (models.TINY.hidden, models.TINY.hidden)
FIRST = "model.layers.0.self_attn.o_proj"
# Only a worker can tell that vLLM has no such module, and that it has no place for one half of the other.
UNLOADABLE = models.lora({"model.layers.0.self_attn.qkv_proj": (3 * SQUARE[0], SQUARE[1])})
HALF = models.lora({FIRST: SQUARE, "model.language_model.layers.1.self_attn.o_proj": SQUARE})
ROOM_FOR_TWO = int(2.5 * sum(map(len, models.lora().values())))


class Server:
    def __init__(self, process, port, cache):
        self.process, self.port, self.cache = process, port, cache
        self.url = f"http://127.0.0.1:{port}"

    def post(self, model, **more):
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
        status, text = http(f"{self.url}/v1/completions", body | more, timeout=300)
        answer = json.loads(text)
        return status, answer["choices"][0]["text"] if status == 200 else answer["error"]["message"]

    def says(self, model):
        status, text = self.post(model)
        assert status == 200, (text, self.process.result())
        return text

    def listed(self):
        return {model["id"] for model in ask(self.port, "/v1/models")["data"]} - {"model"}

    def metrics(self):
        return http(f"{self.url}/metrics")[1]

    def in_metrics(self):
        return set(re.findall(r'^modelstage_model_info{.*/adapters/([^"]+)"', self.metrics(), re.MULTILINE))

    def on_disk(self):
        return {path.parent.name.partition("-")[2] for path in self.cache.rglob("adapter_config.json")}


@pytest.fixture
def serve(bucket, relay, engine_env, tmp_path):
    @contextlib.contextmanager
    def serve(*flags, env=None):
        port, uri = free_port(), bucket.upload(models.llama())
        ours = [
            "--adapters",
            bucket.uri("adapters"),
            "--adapters-size",
            ROOM_FOR_TWO,
            "--cache-dir",
            tmp_path,
        ]
        env = relay.env | engine_env | (env or {})
        with start_modelstage("serve", uri, *ours, *engine_flags(port), *flags, env=env) as process:
            wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=process)
            yield Server(process, port, tmp_path)
            assert process.stop(timeout=120).code == 0, process.result()
        assert not list((tmp_path / "adapters").iterdir())

    for seed, name in enumerate(("sql", "chat", "code")):
        bucket.upload(models.lora(seed=seed), f"adapters/{name}")
    bucket.upload(UNLOADABLE, "adapters/broken")
    return serve


def test_a_request_loads_the_adapter_that_it_names_and_no_bad_one_does_harm(serve, bucket, relay):
    bucket.upload(models.lora({"model.layers.0.self_attn.o_proj": (64, 64)}), "adapters/other")
    bucket.upload(models.lora({"decoder.layers.0.self_attn.o_proj": (128, 128)}), "adapters/misnamed")
    bucket.upload(models.lora(scale=float("nan")), "adapters/diverged")
    bucket.upload(models.lora(scale=1e20), "adapters/huge")
    bucket.upload(HALF, "adapters/half")
    bucket.upload({"adapter_config.json": HALF["adapter_config.json"]}, "adapters/partial")
    with serve(env={"VLLM_PLUGINS": "other"}) as server:
        assert server.listed() == server.in_metrics() == set()
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(server.says, ["sql"] * 4))
        assert server.listed() == server.in_metrics() == {"sql"}
        assert len([e for e in server.process.result().named("staged") if e["kind"] == "adapter"]) == 1
        base, sql = server.says("model"), server.says("sql")
        assert base not in (sql, *answers)

        for name in ("nobody", "../model", "sql/", "a\0b", "x" * 100_000):
            assert server.post(name)[0] == 404
        bad = {"other": "takes 64 inputs", "broken": "vLLM says", "misnamed": "no layer", "diverged": "NaN"}
        bad |= {"huge": "overflows", "half": "no layer of the model for its model.language_model.layers.1"}
        for name, said in bad.items():
            status, why = server.post(name)
            assert status == 400
            assert re.match(f"adapter_incompatible: The adapter '{name}' .*{said}", why)

        status, why = server.post("partial")
        assert (status, why.partition(":")[0], "/" in why) == (400, "file_missing", False)

        assert ask(server.port, "/v1/models")["data"][1]["root"] == "sql"
        path = str(next(server.cache.rglob("adapter_config.json")).parent)
        body = {"lora_name": "sql", "lora_path": path, "name": "x", "src": path}
        for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter/", "/adapters", "/adapters/sql"):
            assert http(server.url + route, body)[0] == 404

        # There is room for two. A worker keeps one, so it reads them again whenever they alternate.
        chat = server.says("chat")
        assert server.says("sql") == sql
        code = server.says("code")
        assert len({base, sql, chat, code}) == 4
        assert server.listed() == server.in_metrics() == server.on_disk() == {"sql", "code"}
        assert (server.says("sql"), server.says("chat")) == (sql, chat)

        outage = relay.inject(faults.error(503))
        status, why = server.post("code")
        assert (status, why.partition(":")[0]) == (503, "store_unavailable")
        assert server.says("chat") == chat
        outage.times = outage.hits
        wait_until(lambda: server.post("code") == (200, code))

        metrics = server.metrics()
        assert 'modelstage_phase{phase="serving"} 1.0' in metrics
        assert not re.search(r"^modelstage_(errors|retries)_total.* [1-9]", metrics, re.MULTILINE)
        counts = dict(
            re.findall(r'^modelstage_adapter_lookups_total{result="(\w+)"} (\d+)', metrics, re.MULTILINE)
        )
        assert (counts["loaded"], counts["unknown"], counts["refused"]) == ("5", "5", "7")
        assert counts["failed"] != "0"


def test_under_traffic_a_name_follows_the_bucket_and_the_base_model_keeps_its_answer(serve, bucket):
    def call(model, route="/v1/completions", key="secret"):
        # Long enough for the prefix cache.
        body = {"model": model, "prompt": "The capital of France is " * 30}
        body |= {} if route == "/tokenize" else {"max_tokens": 16, "temperature": 0}
        headers = {"Authorization": f"Bearer {key}", "X-Amzn-SageMaker-Adapter-Identifier": model}
        answer = urllib3.request("POST", server.url + route, json=body, headers=headers, timeout=300)
        return answer.json()["choices"][0]["text"] if "choices" in answer.json() else answer.status

    def on_disk_after(*request):
        return call(*request), server.on_disk()

    def client(model):
        seen = []
        while not done.is_set():
            seen.append(call(model))
        return [answer for answer, _ in itertools.groupby(seen)]

    # Every kind of layer, and each of vLLM's slots in use.
    vocabulary, width = models.SMOLLM2_VOCABULARY, models.TINY.hidden
    modules = {FIRST: SQUARE, "model.embed_tokens": (width, vocabulary), "lm_head": (vocabulary, width)}
    for seed, name in enumerate(("sql", "chat")):
        bucket.upload(models.lora(modules, seed=seed), f"adapters/{name}")
    flags = ["--api-key", "secret", "--dtype", "float32", "--adapters-size", "1Gi", "--max-cpu-loras", 3]
    flags += ["--lora-target-modules", "o_proj", "embed_tokens", "lm_head"]
    done = threading.Event()
    with serve(*flags) as server, ThreadPoolExecutor(4) as pool:
        for route in ("/tokenize", "/invocations"):
            assert on_disk_after("sql", route, "wrong") == (404, set())
        assert on_disk_after("code", "/tokenize") == (200, {"code"})
        base, old, new = map(call, ("model", "sql", "chat"))
        assert len({base, old, new}) == 3

        clients = [pool.submit(client, model) for model in ("model", "sql", "sql", "sql")]
        try:
            bucket.upload(models.lora(modules, seed=1), "adapters/sql")
            bucket.clear("adapters/code")
            # Nobody asks for the deleted one.
            wait_until(lambda: call("sql") == new and server.in_metrics() == {"sql", "chat"}, 120)
        finally:
            done.set()
        for each in clients[1:]:
            assert each.result() in ([old], [old, new])
        assert on_disk_after("code") == (404, {"sql", "chat"})
        assert clients[0].result() == [base]


@pytest.mark.slow
def test_an_adapter_in_use_is_not_evicted_and_the_users_routes_are_followed(serve, bucket):
    with serve(env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        sql, chat = server.says("sql"), server.says("chat")
        # It is the one that was used longest ago, and a request that is under way has no time of last use.
        body = {"model": "sql", "prompt": ["a"] * 256, "max_tokens": 250, "ignore_eos": True, "stream": True}
        request = urllib.request.Request(
            f"{server.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as stream:
            stream.readline()
            time.sleep(1.5)
            assert http(f"{server.url}/tokenize", {"model": "code", "prompt": "a"}, timeout=300)[0] == 200
            assert server.listed() == server.on_disk() == {"sql", "code"}
        assert server.says("sql") == sql

        bucket.upload(models.lora(seed=1), "adapters/sql")
        assert http(f"{server.url}/v1/unload_lora_adapter", {"lora_name": "sql"})[0] == 200
        assert server.in_metrics() == {"code"}
        assert server.says("sql") == chat
        assert server.in_metrics() == server.on_disk() == {"sql", "code"}


@pytest.mark.slow
def test_clients_that_compete_for_room_or_hang_up_get_their_own_answer_or_are_told_to_wait(serve):
    def client(seed):
        choose, seen = random.Random(seed), []
        for _ in range(15):
            name = choose.choice(names)
            if choose.random() < 0.3:
                body = {"model": name, "prompt": "a", "max_tokens": 200, "ignore_eos": True}
                http(f"{server.url}/v1/completions", body, timeout=choose.uniform(0.01, 0.3))
            else:
                seen.append((name, server.post(name, max_tokens=1)))
            time.sleep(choose.uniform(0, 1))
        return seen

    names = ["sql", "chat", "code"]
    with serve("--dtype", "float32", "--max-loras", 2) as server, ThreadPoolExecutor() as pool:
        right = {name: server.post(name, max_tokens=1) for name in names}
        outcomes = [outcome for seen in pool.map(client, range(3)) for outcome in seen]
        assert [(name, got) for name, got in outcomes if got != right[name] and got[0] != 503] == []
        assert len(server.process.result().named("adapter_evicted")) > 3
        assert {name: server.post(name, max_tokens=1) for name in names} == right
        assert {status for status, _ in right.values()} == {200}
        assert server.listed() == server.in_metrics() == server.on_disk()


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["-tp=2", "-dp=2"])  # The CPU build's pipeline stages die with LoRA on.
def test_several_workers_go_on_after_one_that_they_cannot_load(serve, flag):
    with serve(flag, env=engine_environment(ranks=2)) as server:
        base = server.says("model")
        assert server.post("broken")[0] == 400
        assert len({base, *map(server.says, ("sql", "chat", "code"))}) == 4
        assert server.says("model") == base
        assert server.listed() == {"chat", "code"}


@pytest.mark.slow
def test_a_restarted_server_loads_it_again_and_the_models_digest_asks_only_for_its_evidence(serve, bucket):
    with serve() as server:
        first = server.says("sql")
    digest = modelstage("seal", bucket.uri("model"), env=bucket.store.env).stdout.split()[0]
    assert modelstage("seal", bucket.uri("adapters/sql"), env=bucket.store.env).code == 0
    with serve("--expect-digest", digest) as server:
        assert server.says("sql") == first != server.says("model")
