import json
import sys

import pytest

from tests.support.process import ROOT, run


@pytest.fixture(scope="session")
def run_jobs(default_store, engine_env, tmp_path_factory):
    """Runs {name: job} with tests/engine/jobs.py, and returns {name: result}."""

    def run_jobs(jobs, **env):
        folder = tmp_path_factory.mktemp("jobs")
        (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
        env = default_store.env | engine_env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | env
        command = [sys.executable, "-m", "tests.engine.jobs", folder / "jobs.json", folder]
        result = run(command, env=env, cwd=ROOT, timeout=300 * len(jobs))
        assert all((folder / name).exists() for name in jobs), result
        return {name: json.loads((folder / name).read_text()) for name in jobs}

    return run_jobs
