"""The commands of docs/integrity.md, changed only in their bucket."""

import json
import os

from testbed.checkpoints import write_files
from testbed.evidence import digest, flipped
from testbed.process import BIN, run
from tests.support.docs import example


def test_a_model_is_published_demanded_and_audited(bucket, files, tmp_path):
    def follow(name):
        script = example("integrity.md", name).replace("s3://models", f"s3://{bucket.name}")
        env = bucket.store.env | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        return run(["bash", "-euo", "pipefail", "-c", script], env=env, cwd=tmp_path)

    write_files(files | {"README.md": b"# Llama"}, tmp_path / "llama")
    assert (published := follow("publish")).stdout.startswith(digest(files)), published
    assert json.loads((demanded := follow("demand")).stdout)["digest"] == digest(files), demanded

    bucket.upload(files, "mistral")
    assert (sealed := follow("seal")).stdout.startswith(digest(files)), sealed

    copy = {key.removeprefix("llama/"): bucket.get(key) for key in bucket.keys("llama/")}
    write_files(copy, tmp_path / "copy")
    audited = follow("audit")
    assert (audited.code, audited.stdout.count(": OK\n")) == (0, len(files)), audited
    assert "Verification succeeded" in audited.stdout
    write_files({"README.md": flipped(copy["README.md"], 0)}, tmp_path / "copy")
    assert follow("audit").code != 0
