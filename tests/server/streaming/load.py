"""python -m tests.server.streaming.load DIR TIMEOUT: streams a staged model as a worker would."""

import signal
import sys

from modelstage import ModelstageError, StagedModel
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.staged import ShardRead
from modelstage.status.logs import log_to_stderr, report_failure
from modelstage.streaming.tensors import stream_tensors


def stream_model(staged, progress=None, *, wanted=None, rank=None, destination=None, **options):
    """As vLLM's loader does. Unlike `stream_weights`, it can skip tensors, and shows its progress."""
    reads = wanted and [ShardRead(r.shard, [t for t in r.tensors if wanted(t.name)]) for r in staged.reads()]
    return stream_tensors(prove(staged, Policy()), reads, Options(**options), progress, rank, destination)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))  # As vLLM's workers do.
    log_to_stderr()
    try:
        for name, _ in stream_model(StagedModel.open(sys.argv[1]), timeout=float(sys.argv[2])):
            print(name, flush=True)
    except ModelstageError as error:
        sys.exit(report_failure(error, None))
