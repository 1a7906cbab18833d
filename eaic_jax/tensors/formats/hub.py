"""Models on the Hugging Face Hub, through its own client and cache."""

import re
from pathlib import Path, PurePosixPath

from eaic_jax.core.errors import EAICError
from eaic_jax.tensors.formats.files import shards_of
from eaic_jax.tensors.formats.folders import weights_among

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<inside>.*))?")


def _cached_files(repo: str, revision: str) -> list[str]:
    import huggingface_hub as hub

    repos = hub.scan_cache_dir().repos if Path(hub.constants.HF_HUB_CACHE).is_dir() else ()
    return [
        file.file_path.relative_to(snapshot.snapshot_path).as_posix()
        for cached in repos
        if (cached.repo_type, cached.repo_id) == ("model", repo)
        for snapshot in cached.revisions
        if revision in (snapshot.commit_hash, *snapshot.refs)
        for file in snapshot.files
    ]


def _download(address: str, repo: str, revision: str | None, inside: str) -> Path:
    import huggingface_hub as hub

    try:
        names, offline = hub.list_repo_files(repo, revision=revision), False
    except Exception:  # With no network, the cache may still have it.
        names, offline = _cached_files(repo, revision or "main"), True
        if not names:
            raise

    def fetch(file: PurePosixPath) -> Path:
        return Path(hub.hf_hub_download(repo, str(file), revision=revision, local_files_only=offline))

    chosen = PurePosixPath(inside)
    if inside not in names:
        name = weights_among((path.name for path in map(PurePosixPath, names) if path.parent == chosen), address)
        if name is None:
            raise EAICError(f"{address} holds no checkpoint. If it is in a subfolder, add that to the address.")
        chosen /= name
    if str(config := chosen.with_name("config.json")) in names:
        fetch(config)
    path = fetch(chosen)
    for shard in shards_of(path) if path.suffix == ".json" else ():
        if str(chosen.parent / shard) in names:  # The reader names any that are missing.
            fetch(chosen.parent / shard)
    return path


def download(address: str) -> Path:
    """The local path of `hf://org/name[@revision][/file or folder]`. Only one set of weights is fetched."""
    parts = _ADDRESS.fullmatch(address)
    if not parts:
        raise EAICError(f"{address} is not an address on the Hub. Write hf://org/name, or hf://org/name@revision/file.")
    try:
        return _download(address, parts["repo"], parts["revision"], parts["inside"] or "")
    except EAICError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise EAICError(f"Can't fetch {address}. Check its name, your access and the network. {cause}") from error
