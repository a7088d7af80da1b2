"""Check a built image, saved as an OCI archive, for what a running pod cannot show."""

import argparse
import gzip
import importlib.metadata
import io
import json
import re
import sys
import tarfile

LABELS = ["title", "description", "licenses", "version", "revision", "base.name"]
KEPT = re.compile(r"-packages/(\.wh\.)?(vllm|torch|nvidia|cuda)")


def faults(archive: tarfile.TarFile, most_mb: float | None) -> list[str]:
    def blob(descriptor):
        return archive.extractfile("blobs/" + descriptor["digest"].replace(":", "/"))

    manifest = json.load(blob(json.load(archive.extractfile("index.json"))["manifests"][0]))
    config = json.load(blob(manifest["config"]))["config"]
    top = manifest["layers"][-1]
    with gzip.open(blob(top)) if top["mediaType"].endswith("gzip") else blob(top) as layer:
        content = layer.read()
    megabytes = len(content) / 1e6
    print(f"{archive.name}: {megabytes:.1f} MB above its base, {top['size'] / 1e6:.1f} MB as stored")

    labels = {key.removeprefix("org.opencontainers.image."): value for key, value in config["Labels"].items()}
    version = importlib.metadata.version("modelstage")
    found = [f"the OCI label {name} is empty" for name in LABELS if not labels.get(name)]
    if labels.get("version") != version:
        found.append(f"its version label is not {version}")
    if most_mb and megabytes > most_mb:
        found.append(f"it adds more than {most_mb} MB")
    with tarfile.open(fileobj=io.BytesIO(content)) as files:
        names = [each.name for each in files if not each.isdir() and "/__pycache__/" not in each.name]
    if not any(name.endswith("/bin/modelstage") for name in names):
        found.append("modelstage is not in its top layer")
    if touched := [name for name in names if KEPT.search(name)]:
        found.append(f"it adds or changes vLLM, torch or a CUDA library: {touched[0]}")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("--most-mb", type=float, help="the most that the image may add to its base")
    arguments = parser.parse_args()
    with tarfile.open(arguments.archive) as saved:
        sys.exit("; ".join(faults(saved, arguments.most_mb)) or None)
