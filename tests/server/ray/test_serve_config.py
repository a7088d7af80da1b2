"""Serve configs, as Ray parses them and as `llm_config` rewrites them. Ray is not started."""

import pytest
import yaml

from modelstage import ModelstageError, stage
from modelstage_vllm.ray import llm_config
from testbed.checkpoints import checkpoint
from testbed.evidence import sealed
from tests.server.ray.examples import kuberay

# Importing Ray Serve gives dozens.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def uri(bucket, setenv):
    setenv(bucket.store.env)
    return bucket.upload(checkpoint())


def test_ray_parses_the_ray_service_into_one_stage_on_each_worker(uri, tmp_path):
    from ray.serve.llm import LLMServingArgs
    from ray.serve.schema import ServeDeploySchema

    spec = kuberay("ray-service.yaml")["RayService"]["spec"]
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
    (config,) = LLMServingArgs.model_validate(application.args).llm_configs
    cluster = spec["rayClusterConfig"]
    (workers,) = cluster["workerGroupSpecs"]
    for group in (cluster["headGroupSpec"], workers):
        (fetcher,) = group["template"]["spec"]["initContainers"]
        assert fetcher["args"][1] == config.model_loading_config.model_source

    staged = stage(uri, tmp_path)
    config.model_loading_config.model_source = str(tmp_path)
    engine = llm_config(config).get_engine_config()

    assert application.import_path == "modelstage_vllm.ray:build_openai_app"
    assert engine.placement_bundles == [{"GPU": 1}] * workers["replicas"]
    assert (engine.placement_strategy, engine.pipeline_parallel_degree) == ("STRICT_SPREAD", 3)
    arguments = engine.get_initialization_kwargs()
    assert (arguments["model"], arguments["load_format"]) == (str(tmp_path), "modelstage")
    assert arguments["model_loader_extra_config"]["modelstage"]["expect_revision"] == staged.revision


def test_the_callers_config_stays_as_it_is(uri):
    from ray.serve.llm import LLMConfig

    config = LLMConfig(
        model_loading_config={"model_id": "m", "model_source": uri}, engine_kwargs={"timeout": 9}
    )
    before = config.model_dump()
    assert llm_config(config).get_engine_config().mirror_config is None  # Ray downloads nothing.
    assert config.model_dump() == before


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"callback_config": {"callback_class": "theirs:Callback"}}, "callback_config"),
        ({"runtime_env": {"env_vars": {"AWS_SESSION_TOKEN": "t"}}}, "AWS_SESSION_TOKEN"),
        (
            {
                "deployment_config": {
                    "ray_actor_options": {"runtime_env": {"env_vars": {"AWS_SESSION_TOKEN": "t"}}}
                }
            },
            "AWS_SESSION_TOKEN",
        ),
    ],
)
def test_what_would_be_lost_or_logged_is_refused(uri, changes, named):
    with pytest.raises(ModelstageError, match=f"bad_setting.*{named}"):
        llm_config({"model_loading_config": {"model_id": "m", "model_source": uri}, **changes})


def test_adapters_that_ray_would_download_are_refused_only_under_a_demand(uri, bucket):
    bucket.upload(sealed(checkpoint()))
    config = {
        "model_loading_config": {"model_id": "m", "model_source": uri},
        "lora_config": {"dynamic_lora_loading_path": bucket.uri("adapters")},
    }
    assert llm_config(config).lora_config.dynamic_lora_loading_path == bucket.uri("adapters")
    with pytest.raises(ModelstageError, match=r"evidence_missing.*dynamic_lora_loading_path"):
        llm_config(config | {"engine_kwargs": {"verify": "require"}})
