"""Tells from the shards' ages that one model may be half way through being uploaded over another.

Two saves of one architecture have the same names, sizes and headers, and each shard has a sound checksum.
"""

import itertools
import re
from dataclasses import dataclass

from modelstage.errors import abbreviate
from modelstage.model.plan import Plan
from modelstage.model.shard_numbers import set_of

# One upload may pause for so long, on top of the time that its bytes take on a slow line.
_LONGEST_PAUSE = 3600
_SLOW_BYTES_PER_SECOND = 1e6
_OUT_OF_STEP = 10  # A slow upload has many such gaps, and an overwrite one that is this much longer.
_LONGEST_GAP = 3 * 86400
# An overwrite has ended when nothing has changed for so long, on top of one shard's time on a usual line.
_QUIET_SECONDS = 900
_USUAL_BYTES_PER_SECOND = 5e6
_SNAPSHOT = re.compile(r"(^|/)snapshots/[0-9a-f]{40}/")  # A Hub cache shares shards between revisions.


@dataclass(frozen=True)
class AgeGap:
    """Some shards of one save are much older than the others."""

    description: str
    settles_at: float
    """By then an upload would have replaced another shard."""


def find_age_gap(plan: Plan) -> AgeGap | None:
    shards = {path: shard.stored for path, shard in plan.main_shards.items()}
    # A file that is not numbered like the rest, such as a draft, may well be added later.
    paths = [path for path in shards if set_of(path)] or [p for p in shards if re.search(r"\d", p)]
    paths.sort(key=lambda path: shards[path].modified)
    times = [shards[path].modified for path in paths]
    if len(paths) < 2 or not times[0] or _SNAPSHOT.search(shards[paths[0]].key):
        return None
    gap, older = max((after - before, n) for n, (before, after) in enumerate(itertools.pairwise(times), 1))
    usual_gap = (times[-1] - times[0] - gap) / max(1, len(times) - 2)
    sizes = [shards[path].size for path in paths]
    if gap <= max(
        _LONGEST_PAUSE + sum(sizes[older:]) / _SLOW_BYTES_PER_SECOND,
        min(_OUT_OF_STEP * usual_gap, _LONGEST_GAP),
    ):
        return None
    new, old = abbreviate(paths[older:], 2), abbreviate(paths[:older], 2)
    settles_at = times[-1] + _QUIET_SECONDS + max(sizes) / _USUAL_BYTES_PER_SECOND
    return AgeGap(f"{new} changed {gap / 3600:,.0f} hours after {old}", settles_at)
