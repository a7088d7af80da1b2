"""The driver of test_nodes.py. It writes what it saw to report.json."""

import json
import runpy
from pathlib import Path

import boto3
import ray
from ray.data.llm import vLLMEngineProcessorConfig
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from modelstage_vllm.ray import build_processor
from modelstage_vllm.ray.nodes import stage_on_nodes
from modelstage_vllm.ray.plan import make_plan


@ray.remote(num_cpus=1)
class Replica:
    def start(self, pins):
        try:
            return stage_on_nodes(pins, ray.util.get_current_placement_group())
        except Exception as error:
            return str(error)


def stages(processor):
    return {name: stage.fn_constructor_kwargs for name, stage in processor.stages.items()}


ray.init()
plans = {name: make_plan(f"s3://models/{name}", {}, None) for name in ("kept", "changed")}
boto3.client("s3").put_object(Bucket="models", Key="changed/generation_config.json", Body=b'{"top_k": 3}')
# Every CPU of both workers, so that staging must do without.
group = ray.util.placement_group([{"CPU": 6}] * 2, strategy="STRICT_SPREAD")
strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
replica = Replica.options(scheduling_strategy=strategy).remote()
report = {name: ray.get(replica.start.remote(plan.pins)) for name, plan in plans.items()}

report["job"] = stages(runpy.run_path("job.py")["processor"])
config = vLLMEngineProcessorConfig(
    model_source="s3://models/Qwen3-32B", engine_kwargs={"tokenizer": "s3://models/changed"}
)
report["tokenizer"] = stages(build_processor(config))
Path("report.json").write_text(json.dumps(report))
