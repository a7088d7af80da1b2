"""What one node has staged, in a form from which any other node can stage exactly the same."""

from dataclasses import dataclass
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest, find_staged_model
from modelstage.staging.stage import obtain
from modelstage.status.progress import Progress
from modelstage.system.tasks import in_thread


@dataclass(frozen=True, kw_only=True)
class PinnedModel:
    """It travels in Ray's config, so like the manifest it holds no secret: each node has its own."""

    path: Path
    request: StageRequest
    """With the application's demands, and those that the builder's copy was staged under."""
    fetched: bool
    """A fetcher owns the directory on each node, so it is checked and never written."""

    @classmethod
    def of(cls, staged: StagedModel, options: Options, policy: Policy, *, fetched: bool) -> "PinnedModel":
        request = StageRequest.from_manifest(staged.manifest, policy.pinned_to(staged.revision), options)
        return cls(path=staged.path, request=request, fetched=fetched)

    async def stage(self) -> None:
        """Make this node hold the pinned revision, at the pinned path."""
        try:
            there = self.fetched or await in_thread(self._is_in_place)
            await obtain(self.request, self.path, Progress(), fetched=there)
        except ModelstageError as error:
            raise error.replace(remedy=self._remedy(error.reason)) from None

    def _is_in_place(self) -> bool:
        """Many actors start on one node, and only the first needs the store."""
        staged = find_staged_model(self.request, self.path)
        # The loader takes the region and the addressing from the manifest, and an earlier job's may be stale.
        return staged is not None and staged.manifest.connection == self.request.connection

    def _remedy(self, reason: Reason) -> str:
        """The usual remedies name flags, which nobody has passed here."""
        if reason is Reason.REVISION_MISMATCH and self.fetched:
            return "Recreate all pods of the Ray cluster together. Give each revision its own folder."
        if reason is Reason.REVISION_MISMATCH:
            return "The model has changed since this application or job began. Restore it, or start anew."
        if reason is Reason.VOLUME_UNWRITABLE:
            return "Set cache_dir in engine_kwargs to a folder that every node can write."
        return ""
