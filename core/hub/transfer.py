"""Brings one file into the cache, resuming an interrupted transfer and checking the result against the Hub's hash.

huggingface_hub does neither: it starts a file afresh each time, and checks only its size. So we fill the file's blob
with its transfer functions, under its lock, and then let it link the blob into the snapshot.
"""

import importlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from llama_wizard.errors import MachineError
from llama_wizard.hub.cache import cache_folder, repository_folder
from llama_wizard.hub.failures import ModelUnreachableError, has_socks_proxy, retrying
from llama_wizard.hub.listing import HubFile, Listing
from llama_wizard.hub.progress import Progress
from llama_wizard.units import format_bytes

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

_PARTIAL = ".incomplete"
_ATTEMPTS = 3


def _lock(blob: Path, timeout: float | None = None) -> AbstractContextManager[object]:
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    folder = cache_folder() / ".locks" / blob.parents[1].name
    folder.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(folder / f"{blob.name}.lock", timeout=timeout)


def _bar_class(report: Callable[[], None]) -> Any:
    class Bar:
        """Stands in for tqdm."""

        def __init__(self, **_: object) -> None:
            pass

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *_: object) -> None:
            pass

        def update(self, count: int = 1) -> None:
            report()

    return Bar


def _xet_pieces(metadata: "HfFileMetadata", start: int) -> Iterator[bytes]:
    """The file from `start` on, in order. Ends early if Xet is off, is blocked or fails, so that HTTP takes over."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    # Xet has an HTTP client of its own, which we can't count on to go through a SOCKS proxy.
    if metadata.xet_file_data is None or constants.HF_HUB_DISABLE_XET or has_socks_proxy():
        return
    with suppress(Exception):
        hf_xet = importlib.import_module("hf_xet")  # some platforms have no build of it

        group = hf_xet.XetSession().new_download_stream_group(
            token_refresh_url=metadata.xet_file_data.refresh_route, token_refresh_headers=build_hf_headers()
        )
        stream = group.download_stream(hf_xet.XetFileInfo(metadata.xet_file_data.file_hash, metadata.size), start=start)
        try:
            yield from stream
        finally:
            stream.cancel()


def _append_rest(file: BinaryIO, url: str, metadata: "HfFileMetadata", report: Callable[[], None]) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    def over_http() -> None:
        # The Hub's own address, not the signed one that it redirects to, which may have expired by now.
        http_get(
            url,
            file,
            resume_size=file.tell(),
            headers=build_hf_headers(),
            expected_size=metadata.size,
            tqdm_class=_bar_class(report),
        )

    report()
    if file.tell() != metadata.size:
        for piece in _xet_pieces(metadata, file.tell()):
            file.write(piece)
            report()
    retrying(over_http)  # which does nothing if the file is whole
    report()


def _fill(blob: Path, filename: str, url: str, metadata: "HfFileMetadata", wanted: HubFile, progress: Progress) -> bool:
    """False if what arrived was wrong, and has been thrown away."""
    partial = blob.with_name(blob.name + _PARTIAL)
    with partial.open("ab") as file:
        if metadata.size is None or file.tell() > metadata.size:
            file.seek(0)
            file.truncate()
        _append_rest(file, url, metadata, lambda: progress(f"Downloading {filename}", file.tell(), metadata.size))
        file.flush()
        os.fsync(file.fileno())  # a power cut must not damage a file that has passed its check
    if not wanted.matches(partial, f"Checking {filename}", progress):
        partial.unlink()
        return False
    partial.replace(blob)
    return True


def download(model: str, revision: str | None, filename: str, listed: HubFile, progress: Progress) -> Path:
    """The file's place in its snapshot. What was there is replaced only once the right bytes have arrived.

    Call it while `talking_to_hub`.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import FileMetadataError

    metadata = retrying(lambda: get_hf_file_metadata(hf_hub_url(model, filename, revision=revision)))
    commit, etag = metadata.commit_hash, metadata.etag
    if not commit or not etag or any(part in ("", ".", "..") for part in filename.split("/")):
        raise FileMetadataError(f"The answer for {filename} is not the Hub's.")
    if not commit.isalnum() or Path(etag).name != etag or etag.startswith("."):
        raise FileMetadataError(f"The commit or the ETag of {filename} can't name a file.")

    blob = repository_folder(model) / "blobs" / etag
    blob.parent.mkdir(parents=True, exist_ok=True)
    url = hf_hub_url(model, filename, revision=commit)
    wanted = replace(listed.with_etag(etag), size=metadata.size)
    with _lock(blob):
        is_there = blob.exists() and wanted.matches(blob, f"Checking {filename}", progress)
        if not is_there and not any(_fill(blob, filename, url, metadata, wanted, progress) for _ in range(_ATTEMPTS)):
            raise ModelUnreachableError(
                f"{filename} of {model} arrived damaged {_ATTEMPTS} times: it does not match the Hub's hash.",
                "Check any proxy or mirror (HF_ENDPOINT), and this machine's disk, then try again.",
            )
        link = repository_folder(model) / "snapshots" / commit / filename
        if link.resolve() != blob.resolve():
            link.unlink(missing_ok=True)
    return Path(hf_hub_download(model, filename, revision=revision))


def _arrived_bytes(model: str, listed: HubFile) -> int:
    """How much of a file an earlier download has left."""
    for ending in (_PARTIAL, ""):
        with suppress(OSError):
            return (repository_folder(model) / "blobs" / f"{listed.hash}{ending}").stat().st_size
    return 0


def require_disk(model: str, files: list[HubFile]) -> None:
    (folder := repository_folder(model)).mkdir(parents=True, exist_ok=True)
    needed = sum((file.size or 0) - _arrived_bytes(model, file) for file in files)
    if needed > (free := shutil.disk_usage(folder).free):
        raise MachineError(
            f"{model} needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free.",
            "Free some space, or set HF_HOME to a folder on a larger disk.",
        )


def remove_partials(model: str, listing: Listing) -> None:
    """Those that no download is writing or can resume, whichever program left them."""
    resumable = {f"{file.hash}{_PARTIAL}" for file in listing.values()}
    for partial in repository_folder(model).glob(f"blobs/*{_PARTIAL}"):
        blob = partial.with_name(partial.name.partition(".")[0])
        if partial.name not in resumable or blob.exists():
            with suppress(OSError), _lock(blob, timeout=0.1):  # timing out is an OSError too
                partial.unlink()
