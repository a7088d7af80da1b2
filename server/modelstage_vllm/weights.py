"""The stream for any Python program, without vLLM."""

import dataclasses
import threading
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Unpack

from modelstage.api import read_keywords
from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options, StreamOptions, StrPath
from modelstage.staged import StagedModel
from modelstage.status.progress import Progress
from modelstage.system.environment import tidy_environment
from modelstage.system.tasks import run_blocking
from modelstage_vllm import compat

if TYPE_CHECKING:
    from modelstage_vllm.streaming.settings import StreamSettings

_streaming_threads: set[int] = set()


def stream_weights(
    model: StrPath,
    *,
    device: Any = "cpu",
    local_rank: int = 0,
    local_ranks: int = 1,
    **options: Unpack[StreamOptions],
) -> Generator[tuple[str, Any], None, None]:
    """Yield `(name, tensor)` in file order, for a URI, a folder or a staged directory. The tensors are yours.

    The options are the command line's, spelt with underscores. The model is validated and staged by this
    call. Only the stream's end shows that all is verified, and that no shard changed meanwhile. Both raise
    ModelstageError. Without a digest list, a tensor that was damaged on the way may come a second time.

    `local_ranks` processes of one node, each with its own `local_rank`, share one read of the model.
    """
    if not (isinstance(local_rank, int) and isinstance(local_ranks, int) and 0 <= local_rank < local_ranks):
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"local_rank is {local_rank!r}, and local_ranks is {local_ranks!r}.",
            "Give whole numbers, and count the ranks from 0.",
        )
    settings = read_keywords(options, StreamOptions.__optional_keys__)
    compat.require("torch", *compat.STREAMER)
    tidy_environment()
    # Late, because every vLLM process imports this package.
    from modelstage_vllm.engine.prepare import prepare_model
    from modelstage_vllm.streaming.settings import settings_for

    how = dataclasses.replace(
        settings_for(str(device), settings),
        rank=str(local_rank),
        local_ranks=local_ranks,
        sharers=local_ranks,
    )
    proof = run_blocking(prepare_model(model, settings, Progress(), wait=False))
    staged, how = proof.staged, dataclasses.replace(how, policy=proof.policy)
    if staged.manifest.kind == "presharded":
        raise ModelstageError(
            Reason.WRONG_KIND,
            f"{staged.manifest.source} is pre-sharded, so each of its tensors is one rank's part.",
            "Stream the checkpoint that it was made from.",
        )
    return _stream(staged, how, settings)


def _stream(
    staged: StagedModel, how: "StreamSettings", options: Options
) -> Generator[tuple[str, Any], None, None]:
    from modelstage_vllm.streaming.stream import stream_model

    # A process has one streamer. Another thread waits for its turn, but this one would wait for itself.
    if (thread := threading.get_ident()) in _streaming_threads:
        raise ModelstageError(
            Reason.BAD_SETTING,
            "Another stream of weights is still open.",
            "Read it to its end or close it first.",
        )
    progress = Progress(options.state_dir, f"rank-{how.rank}")
    _streaming_threads.add(thread)
    try:
        yield from stream_model(staged, how, progress)
    except ModelstageError as error:
        progress.failed(error)
        raise
    finally:
        _streaming_threads.discard(thread)
        progress.close()
