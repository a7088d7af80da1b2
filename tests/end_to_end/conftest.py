import dataclasses
import json
import sys

import pytest

from testbed import models
from testbed.checkpoints import write_files
from testbed.engine import ask
from testbed.process import ROOT, run


@pytest.fixture(scope="session")
def run_jobs(default_store, engine_env, tmp_path_factory):
    """Runs {name: job} with tests/end_to_end/jobs.py, and returns {name: result}."""

    def run_jobs(jobs, **env):
        folder = tmp_path_factory.mktemp("jobs")
        (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
        env = default_store.env | engine_env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | env
        command = [sys.executable, "-m", "tests.end_to_end.jobs", folder / "jobs.json", folder]
        result = run(command, env=env, cwd=ROOT, timeout=300 * len(jobs))
        assert all((folder / name).exists() for name in jobs), result
        print(result.stdout[-20_000:], result.stderr[-20_000:])  # Shown only after a failure.
        return {name: json.loads((folder / name).read_text()) for name in jobs}

    return run_jobs


@pytest.fixture(scope="module")
def places_of(default_store, tmp_path_factory):
    """places_of(name, files) gives a URI and a local directory of the same model."""
    bucket, root = default_store.bucket(), tmp_path_factory.mktemp("local")

    def put(name, files):
        if isinstance(files, dict):
            write_files(files, root / name)
            files = root / name
        return bucket.upload(files, name), files

    return put


@dataclasses.dataclass(frozen=True)
class Answer:
    tokens: list[int]

    def asked_of(self, port):
        """What a server answers to the prompt of tests/end_to_end/jobs.py."""
        body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": len(self.tokens)}
        body |= {"ignore_eos": True, "return_token_ids": True}
        return ask(port, "/v1/completions", body)["choices"][0]["token_ids"]


@pytest.fixture(scope="session")
def one_rank_answer(run_jobs):
    """Asks stock vLLM, on the local tiny Llama. In float32, where the ranks' rounding changes no token."""
    job = {"do": "generate", "model": models.llama(), "dtype": "float32"}
    return lambda: Answer(run_jobs({"one": job})["one"]["value"])


@pytest.fixture(scope="session")
def one_rank(one_rank_answer):
    return one_rank_answer()
