"""Resolves a model name or directory, and caches converted models."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import ctranslate2
from huggingface_hub import snapshot_download

from reference_server.engines.local.convert import CHECKPOINT_FILES, convert_checkpoint
from reference_server.errors import SetupError

_FORMAT = 1  # cache format version; increment it when the conversion changes
_HUB_PREFIXES = {"whisper": "openai/whisper-", "t5": "google-t5/t5-"}
_EXAMPLES = {"whisper": "tiny, base, small", "t5": "t5-small"}


def load[Model](kind: str, name: str, device: str, build: Callable[[Path, str], Model]) -> Model:
    """Call `build` with the CTranslate2 model directory and "cpu" or "cuda"."""
    has_cuda = device != "cpu" and ctranslate2.get_cuda_device_count() > 0
    if device == "cuda" and not has_cuda:
        raise SetupError("--device is cuda, but no CUDA device was found. Use auto or cpu.")
    try:
        return build(resolve_model_directory(kind, name), "cuda" if has_cuda else "cpu")
    except Exception as error:  # the libraries' errors have no other common base class
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"Cannot load the {kind} model {name!r}: {type(error).__name__}: {cause}\n"
            f"Name a model on huggingface.co ({_EXAMPLES[kind]}), or a directory with either "
            f"{', '.join(CHECKPOINT_FILES)}, or a CTranslate2 model.bin with tokenizer.json."
            + ("\nIf the CUDA libraries are the cause, use --device cpu." if has_cuda else "")
        ) from error


def resolve_model_directory(kind: str, name: str) -> Path:
    """Return the directory of the CTranslate2 model. A cached model needs no network."""
    directory = Path(name).expanduser()
    if (directory / "model.bin").is_file():
        return directory
    if (directory / "config.json").is_file():
        weights = (directory / "model.safetensors").stat()
        identity = f"{directory.resolve()} {weights.st_size} {weights.st_mtime_ns}"
        return _get_converted_model(kind, identity, name, lambda: directory)
    if directory.is_absolute() or name.startswith("."):
        raise FileNotFoundError("the path is not a model directory")
    repository = name if "/" in name else _HUB_PREFIXES[kind] + name.removeprefix(f"{kind}-")
    return _get_converted_model(
        kind,
        repository,
        repository,
        lambda: Path(snapshot_download(repository, allow_patterns=list(CHECKPOINT_FILES))),
    )


def _get_converted_model(kind: str, identity: str, label: str, fetch: Callable[[], Path]) -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = cache_home / "hibiki-harness" / f"models-{_FORMAT}"
    target = cache / f"{kind}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]}"
    if target.is_dir():
        return target
    print(f"Preparing {label} (cached in {cache})", file=sys.stderr)
    source = fetch()
    cache.mkdir(parents=True, exist_ok=True)
    # The rename is atomic, so an interrupted or concurrent start never loads a partial model.
    with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as temp_dir:
        staged = Path(temp_dir, "model")
        staged.mkdir()
        convert_checkpoint(kind, source, staged)
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise
    return target
