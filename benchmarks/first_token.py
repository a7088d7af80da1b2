"""Cold starts, timed from the first process's start to the first token."""

import itertools
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import sealed_models
from benchmarks.checks import WrongOutputError, confirm_check, succeeded
from benchmarks.lab import CACHE_SIZE, Lab, Sample, s5cmd_copy
from benchmarks.loads import read_into_page_cache, stock_limits
from benchmarks.reference import PROMPTS, acceptable_tokens, check_tokens, next_tokens
from testbed import engine, models, procfs
from testbed.folder_store import FolderStore
from testbed.process import BIN, MODELSTAGE, Process, free_port, http, modelstage, run, wait_until
from testbed.procfs import descendants
from testbed.stores import Store

PHASES = ("download", "boot", "weights", "warm-up", "first request")
# Only modelstage reports its phases, so every contender's are told apart by these lines of vLLM's log.
PHASE_ENDS = {
    "boot": re.compile("Starting to load model|Loading model from scratch"),
    "weights": re.compile("Model loading took|Warming up model|KV cache"),
}
# modelstage is installed beside vLLM, and must cost its peers nothing.
NO_PLUGINS = {"VLLM_PLUGINS": ""}
# With the default batch size, warming up layers of real shapes takes minutes on a CPU.
SMALL_BATCHES = ["--max-num-batched-tokens", 16, "--max-num-seqs", 4]


@dataclass(frozen=True)
class Starts:
    """The contenders. Each method prepares, and returns a function that makes one measured start."""

    eager: bool
    env: dict[str, str] = field(default_factory=dict)
    ranks: int = 1

    def stock(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        command = [BIN / "vllm", "serve", lab.llama_uri, "--load-format", "runai_streamer"]
        return lambda: self._start(lab, command, lab.wipe() | store.env | NO_PLUGINS)

    def s5cmd(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        """The copy goes to memory, which is the best case for it."""
        download = s5cmd_copy(store, lab.llama_uri, lab.memory)
        command = [BIN / "vllm", "serve", lab.memory]
        return lambda: self._start(lab, command, lab.wipe() | store.env | NO_PLUGINS, download=download)

    def defaults(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        command = [MODELSTAGE, "serve", lab.llama_uri]
        return lambda: self._start(lab, command, lab.wipe() | store.env)

    def window(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        """The defaults, but with a window that holds as little of this model as of a large one."""
        command = [MODELSTAGE, "serve", lab.llama_uri, "--head-start", lab.window]
        return lambda: self._start(lab, command, lab.wipe() | store.env)

    def cached(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        """An earlier pod has filled the node cache."""
        cache = lab.disk / "node-cache"
        lab.until_scenario_ends.callback(shutil.rmtree, cache)
        command = [MODELSTAGE, "serve", lab.llama_uri, "--head-start", lab.window, "--node-cache", cache]
        command += ["--node-cache-size", CACHE_SIZE]
        self._start(lab, command, lab.wipe() | store.env)
        return lambda: self._start(lab, command, lab.wipe() | store.env)

    def pushed(self, lab: Lab, store: Store, verify: str = "auto") -> Callable[[], Sample]:
        """The defaults, for a model with a digest list."""
        succeeded(
            modelstage("push", lab.llama, uri := lab.bucket.uri("llama-pushed"), env=store.env, timeout=900)
        )
        command = [MODELSTAGE, "serve", uri, "--verify", verify]

        def confirm(server: Process, _: int) -> None:
            confirm_check(server.result(), "none" if verify == "off" else "digest_list")

        return lambda: self._start(lab, command, lab.wipe() | store.env, then=confirm)

    def unverified(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        return self.pushed(lab, store, "off")

    def everything(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        """Head start, which is on by default, and a warm cache in the store that an earlier pod published."""
        cache = lab.bucket.uri(f"warm-cache-{'eager' if self.eager else 'compiled'}")
        command = [MODELSTAGE, "serve", lab.llama_uri, "--warm-cache", cache]

        def published(server: Process, _: int) -> None:
            server.wait_for_event("warm_cache_published", 300)

        def hit(server: Process, port: int) -> None:
            metrics = http(f"http://127.0.0.1:{port}/metrics")[1]
            if not re.search(r'^modelstage_warm_cache\{result="hit"\} 1', metrics, re.MULTILINE):
                raise WrongOutputError(f"The warm cache was not used: {server.result().events}")

        self._start(lab, [*command, "--no-warm-cache-read-only"], lab.wipe() | store.env, then=published)
        return lambda: self._start(lab, command, lab.wipe() | store.env, then=hit)

    def load_alone(self, lab: Lab, store: FolderStore, *, stock: bool = False) -> Callable[[], Sample]:
        """Only the `weights` phase, for layers of real shapes. modelstage must verify every byte."""
        model = sealed_models.runnable(lab.small)
        command, env = [MODELSTAGE, "serve", store.uri(model), "--verify", "require"], store.env
        if stock:
            command = [BIN / "vllm", "serve", store.uri(model), "--load-format", "runai_streamer"]
            env |= NO_PLUGINS | stock_limits("streamer", self.ranks, models.weight_bytes(model))
        acceptable_tokens(model)

        def load() -> Sample:
            read_into_page_cache(model)
            sample = self._start(lab, [*command, *SMALL_BATCHES], lab.wipe() | env, model=model)
            return {"seconds": sample["phases"]["weights"], "phases": sample["phases"]}

        return load

    def _start(
        self,
        lab: Lab,
        command: list[object],
        env: dict[str, str | None],
        *,
        model: Path | None = None,
        download: list[str] | None = None,
        then: Callable[[Process, int], None] | None = None,
    ) -> Sample:
        model = model or lab.llama
        acceptable, port = acceptable_tokens(model), free_port()
        env = env | engine.engine_environment(ranks=self.ranks) | self.env
        if self.ranks > 1:
            command = [*command, "--tensor-parallel-size", self.ranks]
        if not self.eager and not engine.on_gpu():
            # The CPU build cannot reload its ahead-of-time artifact, so no cache could help it.
            env["VLLM_USE_AOT_COMPILE"] = "0"

        began = time.monotonic()
        if download:
            succeeded(run(download, env=env, timeout=engine.START_TIMEOUT))
        ends = {"download": time.monotonic() if download else began}
        with Process(
            [*command, *engine.engine_flags(port, eager=self.eager)], env=env, cwd=lab.home
        ) as server:
            ends |= _watch(server, port)
            tokens = next_tokens(port, PROMPTS[:1])
            ends["first request"] = time.monotonic()
            tokens += next_tokens(port, PROMPTS[1:])
            memory = _memory_of(server)
            if then:
                then(server, port)
        (lab.disk / "last.log").write_text(server.result().stdout + server.result().stderr)

        check_tokens(command, tokens, acceptable)
        times = [began, *(ends[phase] for phase in PHASES)]
        phases = dict(zip(PHASES, (b - a for a, b in itertools.pairwise(times)), strict=True))
        sample = {"seconds": times[-1] - began, "phases": phases, "tokens": tokens, "memory_bytes": memory}
        sample["weight_bytes"] = models.weight_bytes(model)
        for event in server.result().named("serving"):
            sample["reported_phases"] = event["phase_seconds"]
            sample["reported_boot"] = event["boot"]
            if event["boot"]["fallbacks"]:
                raise WrongOutputError(f"The fast boot failed: {server.result()}")
        return sample


def _memory_of(server: Process) -> int:
    # PSS divides each shared page among its users, so the sum counts it once.
    rollups = (procfs.read(pid, "smaps_rollup") for pid in (server.pid, *descendants(server.pid)))
    sizes = (int(size) for text in rollups for size in re.findall(r"^Pss:\s+(\d+) kB", text, re.MULTILINE))
    return 1024 * sum(sizes)


def _watch(server: Process, port: int) -> dict[str, float]:
    """Wait until the server is healthy, and return when each phase until then ended."""
    ends: dict[str, float] = {}
    position = 0

    def healthy() -> bool:
        nonlocal position
        log = server.result().stdout
        for phase, line in PHASE_ENDS.items():
            if phase not in ends:
                if not (match := line.search(log, position)):
                    break
                ends[phase], position = time.monotonic(), match.end()
        return http(f"http://127.0.0.1:{port}/health", timeout=1)[0] == 200

    wait_until(healthy, engine.START_TIMEOUT, process=server, what="vLLM to be healthy")
    if ends.keys() != PHASE_ENDS.keys():
        raise WrongOutputError(f"This vLLM's log lacks a line that PHASE_ENDS expects: {server.result()}")
    return ends | {"warm-up": time.monotonic()}
