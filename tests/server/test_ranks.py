"""Ranks that meet over torch's real collectives."""

import json
import sys

import pytest

from modelstage import stage
from testbed.checkpoints import checkpoint, write_files
from testbed.process import run

TWO_ENGINES = """
import json, multiprocessing, sys
import torch
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage_vllm.loader.ranks import Ranks

def rank(engine, number):
    meeting = f"file://{sys.argv[2]}/{engine}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=number, world_size=2)
    Ranks.latest = ranks = Ranks(Options(), str(number), 1, torch.distributed.group.WORLD)
    ranks.agree(lambda: StagedModel.open(sys.argv[1]))
    return ranks.local, ranks.engine, Ranks.of_this_process(Options()).engine

with multiprocessing.get_context("fork").Pool(4) as pool:
    print(json.dumps(pool.starmap(rank, [("a", 0), ("a", 1), ("b", 0), ("b", 1)], 1)))
"""


@pytest.mark.slow
def test_two_engines_in_one_container_tell_their_ranks_apart_also_in_a_reload(tmp_path):
    staged = stage(write_files(checkpoint(), tmp_path / "model"), tmp_path / "staged")
    command = [sys.executable, "-c", TWO_ENGINES, staged.path, tmp_path]
    result = run(command, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=120)
    assert result.code == 0, result
    found = json.loads(result.stdout.splitlines()[-1])
    first, second = found[0][1], found[2][1]
    assert first != second
    assert found == [[2, first, first]] * 2 + [[2, second, second]] * 2
