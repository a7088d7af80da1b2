"""Validate a model in S3 or a folder, and stage what vLLM needs in order to stream it."""

from modelstage.api import stage, stage_async
from modelstage.errors import ModelstageError, Reason
from modelstage.staged import StagedModel

__version__ = "0.3.0"
__all__ = ["ModelstageError", "Reason", "StagedModel", "stage", "stage_async"]
