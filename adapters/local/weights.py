"""From a model's name to a GGUF file on disk."""

import re
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from fanjoin.adapters.local.convert import check_supported, convert
from fanjoin.kernel.errors import ModelError

_PREFERRED_QUANTISATIONS = ("q4_k_m", "q8_0", "q4", "q5", "q6")
_CONVERSION = "converted-1.gguf"  # numbered, so that a change to the converter makes a new file
_FETCHED = "fetched.txt"


def find_weights(source: str) -> Path:
    """`source` is a .gguf file, a hub repository, or `owner/repository/file.gguf`."""
    path = Path(source).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{source} is not a GGUF file")
        return path
    named = re.fullmatch(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+\.gguf))?", source)
    if named is None or named["repo"].endswith(".gguf"):
        raise ModelError(f"{source} is neither a .gguf file here nor a hub repository such as owner/name")
    try:
        return _from_hub(named["repo"], named["file"])
    except ModelError:
        raise
    except Exception as error:  # the hub's HTTP library differs between its versions
        raise ModelError(f"cannot get {source} from the model hub: {_cause(error)}") from error


def _from_hub(repo: str, file: str | None) -> Path:
    """What is on disk is used without asking the hub, so that a second run works offline."""
    folder = hub.cached_assets_path("fanjoin", namespace=repo)
    if file is None and (folder / _CONVERSION).exists():
        return folder / _CONVERSION
    if file is None and (folder / _FETCHED).exists():
        file = (folder / _FETCHED).read_text(encoding="utf-8")
    if file is not None:
        return _download(repo, file)

    files = hub.list_repo_files(repo)
    if ggufs := [name for name in files if name.endswith(".gguf") and not re.search(r"mmproj|-of-\d+", name)]:
        file = min(ggufs, key=_preference)
        (folder / _FETCHED).write_text(file, encoding="utf-8")
        return _download(repo, file)

    if not {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"} <= set(files):
        raise ModelError(f"{repo} has no GGUF file in one piece; name a repository that has")
    config, tokenizer = _download(repo, "config.json"), _download(repo, "tokenizer.json")
    check_supported(repo, config, tokenizer)
    chat, tensors = _download(repo, "tokenizer_config.json"), _download(repo, "model.safetensors")
    convert(config, tokenizer, chat, tensors, folder / _CONVERSION)
    return folder / _CONVERSION


def _download(repo: str, file: str) -> Path:
    cached = hub.try_to_load_from_cache(repo, file)
    return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repo, file))


def _preference(name: str) -> tuple[list[bool], str]:
    return [quantisation not in name.lower() for quantisation in _PREFERRED_QUANTISATIONS], name


def _cause(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "it is gated; accept its terms and set HF_TOKEN"
    if isinstance(error, RepositoryNotFoundError):
        return "there is no such repository, or it is private"
    if isinstance(error, HfHubHTTPError) and error.response is not None:
        return f"the hub answered HTTP {error.response.status_code}"
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
