"""Reads the start of a file on the Hub without downloading the rest. Use it while `talking_to_hub`."""

from llama_wizard.hub.failures import retrying

_TIMEOUT_SECONDS = 30
_PARTIAL_CONTENT = 206
_PAST_THE_END = 416
_FIRST_READ = 2**20
_GROWTH = 3  # each request asks for this many times what has been read, so a long header takes few of them


def _read_once(model: str, revision: str | None, name: str, first: int, count: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = {**build_hf_headers(), "Range": f"bytes={first}-{first + count - 1}"}
    url, data = hf_hub_url(model, name, revision=revision), bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as reply:
        if reply.status_code == _PAST_THE_END:
            return b""
        hf_raise_for_status(reply)
        # A mirror may ignore the range and send the whole file.
        start = 0 if reply.status_code == _PARTIAL_CONTENT else first
        for piece in reply.iter_bytes():
            data += piece
            if len(data) >= start + count:
                break
    return bytes(data[start : start + count])


def read_range(model: str, revision: str | None, name: str, first: int, count: int) -> bytes:
    """Fewer bytes than `count` only at the file's end."""
    return retrying(lambda: _read_once(model, revision, name, first, count)) if count else b""


class RemoteFile:
    """Reads forwards, for a header that does not say how long it is."""

    def __init__(self, model: str, revision: str | None, name: str) -> None:
        self._place = (model, revision, name)
        self._fetched = 0
        self._unread = b""

    def read(self, count: int, /) -> bytes:
        if not self._unread:
            self._unread = read_range(*self._place, self._fetched, max(_FIRST_READ, _GROWTH * self._fetched))
            self._fetched += len(self._unread)
        data, self._unread = self._unread[:count], self._unread[count:]
        return data
