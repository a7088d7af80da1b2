"""`modelstage push`: from a folder, a bucket or the Hub to a bucket, with digests."""

from collections.abc import Collection
from typing import NoReturn

from modelstage.commands.lifecycle import exit_now, run_command, until_signalled
from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.publishing.contents import find_contents, request_for
from modelstage.publishing.earlier import Signer
from modelstage.publishing.next_step import next_step
from modelstage.publishing.push import Destination, push_model
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_bucket_folder, parse_push_source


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
        print(next_step(folder, contents.model.plan, digest, destination.selection, options, flags))
        return 0

    exit_now(run_command(until_signalled(run(), clean_exit=False), options, progress))
