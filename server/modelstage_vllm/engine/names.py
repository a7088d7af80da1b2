"""The names by which vLLM knows us."""

LOAD_FORMAT = "modelstage"
PLUGIN = "modelstage"
EXTRA_CONFIG_KEY = "modelstage"
"""Under this key, `model_loader_extra_config` carries our options to the workers."""
EXTRA_CONFIG_FLAG = "model-loader-extra-config"
MIDDLEWARE = "modelstage_vllm.middleware.ModelstageMiddleware"
