"""`modelstage push` and `seal`. Each prints the digest, and the command that serves exactly that."""

import shlex
from collections.abc import Collection
from typing import NoReturn

from modelstage.commands.lifecycle import exit_now, run_command
from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.plan import Plan
from modelstage.model.skip_rules import Selection
from modelstage.options import Options, flag_of
from modelstage.publishing.contents import find_contents, request_for
from modelstage.publishing.earlier import Signer
from modelstage.publishing.push import Destination, push_model
from modelstage.publishing.seal import seal_model
from modelstage.status.progress import Progress
from modelstage.stores.location import Location
from modelstage.stores.sources import parse_bucket_folder, parse_push_source, parse_source
from modelstage.system.sizes import GIB

_CONNECTION = ("endpoint_url", "region", "addressing", "ca_bundle")


def push(src: str, dest: str, options: Options, flags: Collection[str]) -> NoReturn:
    """`flags` names the options that were on the command line."""
    source = parse_push_source(src)
    if not (folder := parse_bucket_folder(dest)):
        raise ModelstageError(
            Reason.BAD_SETTING,
            "The destination of a push must be in a bucket.",
            "Write s3://BUCKET/FOLDER. To add digests to a folder where it is, run `modelstage seal`.",
        )
    signer = Signer(options.sign_key) if options.sign_key else None
    reading, writing = request_for(source, options), request_for(folder, options)
    progress = Progress()

    async def run() -> int:
        async with reading.open_store(progress) as store, writing.open_store(progress) as bucket:
            contents = await find_contents(store, reading)
            destination = Destination(bucket, writing, contents)
            digest = await push_model(store, contents, destination, signer)
        print(_next_step(folder, contents.model.plan, digest, destination.selection, options, flags))
        return 0

    exit_now(run_command(run(), options, progress, clean_exit=False))


def seal(src: str, options: Options, flags: Collection[str]) -> NoReturn:
    """`flags` names the options that were on the command line."""
    source = parse_source(src)
    signer = Signer(options.sign_key) if options.sign_key else None
    request, progress = request_for(source, options), Progress()

    async def run() -> int:
        async with request.open_store(progress) as store:
            contents = await find_contents(store, request)
            digest = await seal_model(store, contents, signer, replace=options.replace)
        model = contents.model
        print(_next_step(model.folder, model.plan, digest, request.selection, options, flags))
        return 0

    exit_now(run_command(run(), options, progress, clean_exit=False))


def _next_step(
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
