"""What the Hub says that a repository holds, and whether a file on disk is what it describes."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from llama_wizard.hub.failures import retrying
from llama_wizard.hub.progress import Progress

QUICK_TIMEOUT_SECONDS = 3  # for a question that a start can do without

_TIMEOUT_SECONDS = 15
_BLOCK_BYTES = 2**22
_HASH = re.compile(r"(?!0+$)([0-9a-f]{40}|[0-9a-f]{64})")  # all zeros is Git's way of giving none


def _as_hash(text: str | None) -> str | None:
    return text if text and _HASH.fullmatch(text) else None


@dataclass(frozen=True)
class HubFile:
    """A file's size and hash: SHA-256 for a large file, and Git's SHA-1 for a small one. A mirror may give neither."""

    size: int | None = None
    hash: str | None = None

    def with_etag(self, etag: str) -> "HubFile":
        """The Hub's ETag is the hash too, and the cache names a blob after it."""
        return replace(self, hash=self.hash or _as_hash(etag))

    def matches(self, file: Path, task: str, progress: Progress) -> bool:
        """False, too, for a file that can't be read."""
        try:
            return self._matches(file, task, progress)
        except OSError:
            return False

    def _matches(self, file: Path, task: str, progress: Progress) -> bool:
        size = file.stat().st_size
        if self.size is not None and size != self.size:
            return False
        if self.hash is None:
            return True
        # Git hashes a header before the content. A mirror's ETag may be of the content alone.
        digests = [hashlib.sha256()] if len(self.hash) == 64 else [hashlib.sha1(b"blob %d\0" % size), hashlib.sha1()]
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                for digest in digests:
                    digest.update(block)
                if size > _BLOCK_BYTES:
                    progress(task, stream.tell(), size)
        return any(digest.hexdigest() == self.hash for digest in digests)


Listing = dict[str, HubFile]


def read_listing_once(model: str, revision: str | None, timeout: float = _TIMEOUT_SECONDS) -> Listing:
    from huggingface_hub import model_info

    files = model_info(model, revision=revision, files_metadata=True, timeout=timeout).siblings or ()
    return {
        file.rfilename: HubFile(file.size, _as_hash(file.lfs.sha256 if file.lfs else file.blob_id)) for file in files
    }


def read_listing(model: str, revision: str | None) -> Listing:
    """Call it while `talking_to_hub`."""
    return retrying(lambda: read_listing_once(model, revision))
