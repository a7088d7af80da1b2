"""What `push` and `seal` print: the digest, and the command that serves exactly that."""

import shlex
from collections.abc import Collection

from modelstage.model import limits
from modelstage.model.plan import Plan
from modelstage.model.skip_rules import Selection
from modelstage.options import Options, flag_of
from modelstage.stores.location import Location
from modelstage.system.sizes import GIB

_CONNECTION = ("endpoint_url", "region", "addressing", "ca_bundle")


def next_step(
    folder: Location, plan: Plan, digest: str, selection: Selection, options: Options, flags: Collection[str]
) -> str:
    """Of the connection it repeats only `flags`. Variables hold for the next command as they did for this."""
    values = {name: getattr(options, name) for name in _CONNECTION if name in flags and not folder.path}
    values |= {"include": selection.include, "exclude": selection.exclude}
    if selection.weights != "auto":
        values["weights"] = selection.weights
    staged = plan.staged_bytes + limits.MAX_DIGEST_LIST_BYTES + limits.MAX_SIGNATURE_BYTES
    if staged > Options().max_staged_size:
        values["max_staged_size"] = f"{-(-staged // GIB)}Gi"
    # An adapter is served only beside a model.
    words = ["modelstage", "check" if plan.kind == "adapter" else "serve", str(folder.path or folder)]
    words += ["--expect-digest", digest]
    for name, value in values.items():
        for each in value if isinstance(value, tuple) else filter(None, [value]):
            words += [flag_of(name), str(each)]
    words += [flag_of("ignore_index")] * selection.ignore_index
    return f"{digest}\n{shlex.join(words)}"
