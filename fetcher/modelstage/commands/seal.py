"""`modelstage seal`: digests for a model that is already in a bucket or a folder."""

from collections.abc import Collection
from typing import NoReturn

from modelstage.commands.lifecycle import exit_now, run_command, until_signalled
from modelstage.options import Options
from modelstage.publishing.contents import find_contents, request_for
from modelstage.publishing.earlier import Signer
from modelstage.publishing.next_step import next_step
from modelstage.publishing.seal import seal_model
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_source


def seal(src: str, options: Options, flags: Collection[str]) -> NoReturn:
    """`flags` names the options that were on the command line."""
    source = parse_source(src)
    signer = Signer(options.sign_key) if options.sign_key else None
    request, progress = request_for(source, options), Progress()

    async def run() -> int:
        async with request.open_store(progress) as store:
            contents = await find_contents(store, request)
            digest = await seal_model(store, contents, signer, replace=options.replace)
        print(
            next_step(contents.model.folder, contents.model.plan, digest, request.selection, options, flags)
        )
        return 0

    exit_now(run_command(until_signalled(run(), clean_exit=False), options, progress))
