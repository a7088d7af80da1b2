"""From a source, a role and a policy to a staged, proved model. Nothing loads a model by another way."""

from pathlib import Path

from modelstage.policy import Policy
from modelstage.proof import Proof, prove, report_small_files
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest
from modelstage.staging.stage import stage_model
from modelstage.status.progress import Progress
from modelstage.system.tasks import in_thread


async def obtain(request: StageRequest, dest: Path, progress: Progress, *, fetched: bool = False) -> Proof:
    """If it is `fetched`, somebody else has staged `dest`, which is then only read."""
    staged = await (
        in_thread(lambda: StagedModel.open(dest)) if fetched else stage_model(request, dest, progress)
    )
    return await accept(staged, request.policy, progress)


async def accept(staged: StagedModel, policy: Policy, progress: Progress) -> Proof:
    """Before vLLM reads the directory, since that may run the model's code."""
    proof = await in_thread(lambda: prove(staged, policy))
    report_small_files(proof.staged.manifest, proof, progress)
    return proof
