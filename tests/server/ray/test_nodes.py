"""Staging across real Ray nodes, as an engine over several would need it. No engine is started."""

import json

import pytest

from testbed.checkpoints import checkpoint
from testbed.process import ROOT
from testbed.stores import minio_server
from tests.server.ray.cluster import HEAD, ray_cluster
from tests.server.ray.examples import kuberay
from tests.support.isolation import isolated

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@isolated
def test_every_node_of_a_placement_group_stages_the_pinned_revision(home):
    with minio_server() as store, ray_cluster(home, store.env, workers=2) as cluster:
        bucket = store.bucket("models")
        for name in ("kept", "changed", "Qwen3-32B"):
            bucket.upload(checkpoint(), name)
        (home / "job.py").write_text(kuberay("ray-job.yaml")["ConfigMap"]["data"]["batch.py"])

        driver = cluster.run("python", ROOT / "tests/server/ray/group_driver.py")

        assert driver.code == 0, str(driver)
        report = json.loads((home / "report.json").read_text())
        kept = {name: manifest for name, manifest in cluster.staged(HEAD).items() if name.startswith("kept-")}
        assert len(kept) == 1
        for worker in cluster.workers:
            assert cluster.staged(worker) == kept
        assert report["kept"] is None
        assert "revision_mismatch: On Ray node 127.0.0." in report["changed"]

        engine = report["job"]["vLLMEngineStage"]
        assert list(report["job"]) == [
            "ChatTemplateStage",
            "TokenizeStage",
            "vLLMEngineStage",
            "DetokenizeStage",
        ]
        assert engine["engine_kwargs"]["load_format"] == "modelstage"
        assert engine["engine_kwargs"]["distributed_executor_backend"] == "ray"
        assert {stage["model"] for stage in report["job"].values()} == {engine["model"]}

        models = {name: stage["model"] for name, stage in report["tokenizer"].items()}
        engine = report["tokenizer"]["vLLMEngineStage"]
        assert models.pop("vLLMEngineStage") != engine["engine_kwargs"]["tokenizer"]
        assert set(models.values()) == {engine["engine_kwargs"]["tokenizer"]}
