"""How this process has vLLM start its children. vLLM reads that from a variable before each start."""

import os
from dataclasses import dataclass

from modelstage.status.logs import log
from modelstage.system.environment import variable

VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"


@dataclass
class StartMethod:
    """One for the process. Outside `modelstage serve`, nothing is asked and nothing is chosen."""

    asked: str | None = None
    """auto, fork or spawn."""
    asked_by: str = ""
    chosen: str | None = None
    """fork, spawn, or mixed: the engine is forked, and spawns its workers."""

    @property
    def forks(self) -> bool:
        return self.chosen in ("fork", "mixed")

    def ask_for(self, boot: str) -> None:
        theirs = variable(VARIABLE)
        self.asked = theirs or boot
        self.asked_by = f"{VARIABLE} is {theirs}" if theirs else f"--boot is {boot}"

    def choose(self, chosen: str, why: str) -> None:
        if chosen != self.chosen:
            log.info("boot", method=chosen, why=why)
        self.chosen = chosen
        self.export()

    def avoid_fork(self, why: str) -> None:
        """For a reason that came to light later. Somebody who asked for a fork still gets it."""
        if self.asked == "auto" and self.forks:
            self.choose("spawn", why)

    def rule_out_fork(self, why: str) -> None:
        """For a fork that would give wrong answers. In a program of the user's, their variable still wins."""
        if self.asked or not variable(VARIABLE):
            self.choose("spawn", why)

    def export(self) -> None:
        os.environ[VARIABLE] = "fork" if self.forks else "spawn"


method = StartMethod()
