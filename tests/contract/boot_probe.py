"""python -m tests.contract.boot_probe: imports vLLM as the fast boot does, and prints what it then finds."""

import importlib
import json
import os
import sys
import threading

from modelstage_vllm.boot import entry, process
from modelstage_vllm.boot.method import method
from modelstage_vllm.engine.flags import Flags

read = set()


class Watched(type(os.environ)):
    def __getitem__(self, name):
        read.add(os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self):
        return iter(())  # tqdm looks at every variable, and keeps none but its own.


def main():
    method.ask_for("auto")
    plain, os.environ.__class__ = os.environ.__class__, Watched
    entry.import_vllm()
    early = sorted(read)
    importlib.import_module("vllm.plugins").load_general_plugins()
    os.environ.__class__ = plain
    found = {
        "read": early,
        "read with plugins": sorted(read),
        "threads": process.other_threads(),
        "cuda": process.cuda_is_initialised(),
    }

    from vllm.platforms import current_platform

    from modelstage_vllm.boot.forks import discourages_fork

    found["platform"] = type(current_platform).__name__
    found["flags"] = {line: discourages_fork(Flags(line.split())) for line in sys.argv[1:]}
    os.environ["VLLM_ENABLE_CUDA_COMPATIBILITY"] = "1"
    found["compatibility"] = discourages_fork(Flags([]))
    threading.Thread(target=threading.Event().wait, name="theirs", daemon=True).start()
    found["thread"] = discourages_fork(Flags([]))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
