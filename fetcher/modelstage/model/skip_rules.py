"""Which files are known to be unneeded. All else is staged, since allow-lists keep losing files."""

import posixpath
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from modelstage.model.listing import Listing
from modelstage.model.paths import is_ours
from modelstage.system.sizes import MIB

SMALL_WEIGHTS = 256 * MIB
"""Beside the main shards, a weight file up to this size is taken for a head or a projector."""

EXCLUDED = "excluded"
TOOL_DATA = "tool data"
TRAINING_STATE = "training state"
FOREIGN_WEIGHTS = "weights for another framework"
PICKLED_WEIGHTS = "pickled weights, which cannot be streamed"

# Changing these tables changes revisions that people have pinned.
_FOLDERS = {
    r"original|metal|onnx|openvino|coreml|.*\.mlpackage|tflite|gguf|mlx": FOREIGN_WEIGHTS,
    r"\.git|\.github|\.cache|\.huggingface|\.ipynb_checkpoints|__pycache__|__MACOSX|\.Trash.*": TOOL_DATA,
    r"checkpoint-\d+|global_step\d+|runs|wandb|\.eval_results": TRAINING_STATE,
}
_FILES = {
    r".*_\$folder\$|\.keep|\.gitkeep|\.s3keep|\.bzEmpty|\.emptyFolderPlaceholder": "folder marker",
    r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|.*~|.*:Zone\.Identifier": "desktop litter",
    r"\.git(attributes|ignore)": TOOL_DATA,
    r"README(\.\w+)?\.md|.*\.(pdf|ipynb)": "documentation",
    r".*\.(png|jpe?g|gif|svg|webp|bmp|ico|mp4|mov|webm)": "picture",
    r".*\.(gguf|ggml|onnx|onnx[_.]data|h5|msgpack|ot|tflite|mlmodel|keras|nemo|llamafile)"
    r"|.*\.(h5|msgpack)\.index\.json|openvino_.*\.(bin|xml)|.*\.ckpt(\..*)?": FOREIGN_WEIGHTS,
    r"(optimizer|scheduler|scaler|rng_state|training_args)([-_.]\d+)?\.(pt|pth|bin|safetensors)"
    r"|.*optim_states\.pt|trainer_state\.json|events\.out\.tfevents\..*": TRAINING_STATE,
}
_PICKLE = re.compile(r".*\.(bin|pt|pth|pkl)")
_PICKLED_CHECKPOINT = re.compile(r"(pytorch_model|adapter_model|consolidated).*\.(bin|pth|bin\.index.*json)")
UNFINISHED = "left by an unfinished download"
_TOOL_FOLDER = re.compile(r"(?:^|/)(\.+[^/.][^/]*|@eaDir|_temporary|#recycle|\$RECYCLE\.BIN)/")
# A control file lies beside its target until that is whole.
CONTROL_FILE = re.compile(
    r"(.+)\.(?:aria2|aria2__temp|lftp-pget-status)|(.+\.(?:safetensors|bin|json|model))\.st"
)
# These become their target. The AWS CLI appends eight hex digits, and rsync six characters to a hidden name.
_PARTIAL_FILE = re.compile(
    r"(.+?\.\w+?)(?:_\.gstmp|(?:\.[0-9a-f]{8,64})?"
    r"\.(?:part|part\.minio|partial|filepart|incomplete|(?:cr|op)?download|downloading|!qB|!ut))"
    r"|(.+\.\w+)\.(?:te?mp|[0-9a-fA-F]{8})|\.(.+\.(?:safetensors|bin|json))\.[0-9A-Za-z]{6}"
)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The user's say in what the model consists of. The manifest records it."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    """KServe's allow-list."""
    weights: str = "auto"
    ignore_index: bool = False

    def excludes(self, path: str) -> bool:
        return _matches(self.exclude, path)

    def includes(self, path: str) -> bool:
        return _matches(self.include, path) and not is_ours(path)

    def skips_folder(self, folder: str, *, hidden: bool = True) -> str | None:
        """Why the folder need not be listed, if it need not. Without `hidden`, being hidden is no reason."""
        if any(_covers(pattern, folder) for pattern in self.exclude):
            return EXCLUDED
        if any(_may_reach(pattern, folder) for pattern in self.include) and not is_ours(folder):
            return None
        return _unneeded_folder(folder) or (TOOL_DATA if hidden and tool_folder(folder) else None)

    def skips_file(self, path: str, size: int, beside_safetensors: bool) -> str | None:
        if self.excludes(path) or (self.only and not _matches(self.only, path)):
            return EXCLUDED
        if self.includes(path):
            return None
        name = posixpath.basename(path)
        if why := _unneeded_folder(path) or _first_match(_FILES, name):
            return why
        # In a folder of its own, a pickle is the only copy of some part, such as 2_Dense.
        big = size > SMALL_WEIGHTS and "/" not in path and _PICKLE.fullmatch(name)
        is_a_copy = beside_safetensors and (big or _PICKLED_CHECKPOINT.fullmatch(name))
        return PICKLED_WEIGHTS if is_a_copy else None


def filter_listing(listing: Listing, selection: Selection) -> tuple[list[str], dict[str, str]]:
    """The paths to keep, and the reason for each of the rest."""
    with_safetensors = {posixpath.dirname(path) for path in listing.objects if path.endswith(".safetensors")}
    kept, skipped = [], dict(listing.skipped_folders)
    for path, stored in listing.objects.items():
        if not path or path.endswith("/") or (not stored.size and f"{path}/" in listing.folders):
            continue  # A folder marker.
        why = selection.skips_file(path, stored.size, posixpath.dirname(path) in with_safetensors)
        if not why and not (stored.size or stored.etag):  # A broken link, which may stand for a folder.
            why = selection.skips_folder(f"{path}/")
        if why:
            skipped[path] = why
        else:
            kept.append(path)
    return kept, skipped


def marks_a_model(key: str) -> bool:
    name = posixpath.basename(key)
    return name in ("config.json", "params.json", "adapter_config.json") or name.endswith(".safetensors")


def _unneeded_folder(path: str) -> str | None:
    if is_ours(path):
        return "modelstage's own"
    return next(filter(None, (_first_match(_FOLDERS, name) for name in path.split("/")[:-1])), None)


def _first_match(rules: dict[str, str], name: str) -> str | None:
    return next((why for rule, why in rules.items() if re.fullmatch(rule, name, re.IGNORECASE)), None)


def _matches(patterns: tuple[str, ...], path: str) -> bool:
    """Globs match whole paths, `*` crosses slashes, and a folder's name stands for all that is in it."""
    return any(fnmatchcase(path, pattern) or _covers(pattern, path) for pattern in patterns)


def _covers(pattern: str, path: str) -> bool:
    inside = fnmatchcase(path, pattern.rstrip("/") + "/*")
    return inside or (pattern.endswith("*") and fnmatchcase(path, pattern))


def _may_reach(pattern: str, folder: str) -> bool:
    literal, *wild = re.split(r"[*?\[]", pattern, maxsplit=1)
    start = literal if wild else literal.rstrip("/") + "/"
    return f"{literal}/".startswith(folder) or folder.startswith(start)


def download_of(path: str) -> str | None:
    """The file whose download has left this one."""
    folder, slash, name = path.rpartition("/")
    match = CONTROL_FILE.fullmatch(name) or _PARTIAL_FILE.fullmatch(name)
    return match and folder + slash + match[match.lastindex or 0]


def tool_folder(path: str) -> str | None:
    """The outermost hidden folder on the path, with its slash."""
    match = _TOOL_FOLDER.search(path)
    return path[: match.end()] if match else None
