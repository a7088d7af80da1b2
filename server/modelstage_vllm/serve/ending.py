"""Turns the end of vLLM into an exit code, and a message that can be read without its log."""

import signal
import textwrap

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.status.logs import report_failure
from modelstage.status.progress import Progress
from modelstage.status.summary import summarise
from modelstage.status.terminal import is_terminal
from modelstage_vllm.boot.handover import USAGE_ERROR
from modelstage_vllm.serve.supervisor import VllmExit

_MAX_CAUSE = 1500
_SIGNALS = {128 + each: each for each in signal.Signals}


def exit_code(
    ending: VllmExit, cause: str | None, options: Options, progress: Progress, *, only_help: bool
) -> int:
    if ending.error:  # It has been counted.
        return report_failure(ending.error, options.termination_log)
    # When an engine or a worker dies, vLLM shuts down in good order, with 0. Nobody asked it to.
    code = ending.code or int(not only_help)
    if code:
        problem = f"vLLM exited with code {ending.code} while {summarise(progress.all_records()).phase}."
        if _SIGNALS.get(ending.code) is signal.SIGKILL:
            problem += " Something killed it, most often for lack of memory."
        elif ending.code in _SIGNALS:
            problem += f" It got {_SIGNALS[ending.code].name}."
        elif not (ending.code or cause):
            problem += " Its engine ended without an error, as when it is killed for lack of memory."
        if cause:
            problem += f" Its error was: {textwrap.shorten(cause, _MAX_CAUSE).rstrip('.')}."
        remedy = "The container's log has the rest (kubectl logs --previous)."
        if is_terminal():
            remedy = "Its own log, above, has the rest."
        if ending.code == USAGE_ERROR:
            remedy = "Correct the flag. `modelstage serve --help` leads to those of vLLM."
        progress.failed(error := ModelstageError(Reason.VLLM_FAILED, problem, remedy))
        report_failure(error, options.termination_log)
    return code
