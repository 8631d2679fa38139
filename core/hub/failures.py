"""Turns what can go wrong between here and the Hub into errors that name the cause, and retries what may pass."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.model_names import catalogue_entry, did_you_mean, split_tag

_Result = TypeVar("_Result")

_WAITS_SECONDS = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 300  # the Hub counts requests in windows of five minutes
_PROXY_VARIABLES = ("ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY")


class ModelNotFoundError(BadInputError):
    """The Hub has no such model, or hides it from this user."""


class ModelUnreachableError(UserError):
    """The model may well exist, but can't be fetched now."""


class ModelGatedError(ModelUnreachableError):
    """The model's licence has to be accepted first."""


def _is_busy(status: int | None) -> bool:
    return status is not None and (status in (408, 429) or status >= 500)


def _hub_failure(error: Exception, model: str, revision: str | None) -> UserError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    named, model = model, split_tag(model)[0]
    entry = catalogue_entry(model)
    if isinstance(error, errors.GatedRepoError) or (status in (401, 403) and entry and entry.gated):
        return ModelGatedError(
            f"{model} is gated, and the Hub refused access.",
            f"Accept its licence at https://huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelNotFoundError(f"{model} has no revision {revision!r}.", "Give a branch, a tag or a commit.")
    if isinstance(error, errors.EntryNotFoundError) and status == 404:
        return UserError(
            f"The Hub lacks a file that {model} needs.",
            "Try again later, or choose another revision or copy of the model.",
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return ModelNotFoundError(
            f"The Hub has no model {model}.",
            f"{did_you_mean(model)}Check the spelling. If it is private, run `hf auth login` or set HF_TOKEN.",
        )
    if status in (401, 403):
        return ModelUnreachableError(
            f"The Hub refused access to {model} (HTTP {status}).",
            "Check the model's name, that your token may read it (`hf auth whoami`), and any proxy's rules.",
        )
    if _is_busy(status):
        return ModelUnreachableError(
            f"The Hub is busy or down, and did not send {model} (HTTP {status}).",
            "Try again later: the download goes on where it stopped."
            + (" `hf auth login` raises your limit on requests." if status == 429 else ""),
        )
    if constants.HF_HUB_OFFLINE:
        return ModelUnreachableError(
            f"{named} is not on disk, and HF_HUB_OFFLINE forbids downloading it.",
            "Unset HF_HUB_OFFLINE, or give a folder that holds the model.",
        )
    if (isinstance(error, OSError) and error.errno and error.filename) or getattr(error, "errno", None) == errno.ENOSPC:
        return MachineError(
            f"Can't store {model}: {error}.",
            "Free some space, or set HF_HOME to a folder that you can write to.",
        )
    # Only the error's type: its text can hold a signed URL or a proxy's password.
    cause = f"HTTP {status}" if status else type(error).__name__
    return ModelUnreachableError(
        f"Can't reach the Hub to fetch {model} ({cause}).",
        "Check the network, HTTPS_PROXY, ALL_PROXY and HF_ENDPOINT, then try again. What has arrived is kept.",
    )


def _proxies() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if value and name.upper() in _PROXY_VARIABLES}


def has_socks_proxy() -> bool:
    return any(address.lower().startswith("socks") for address in _proxies().values())


def _prepare_proxy() -> None:
    from huggingface_hub import get_session

    names = list(_proxies())
    for name in names:
        # GNOME writes socks://, which the HTTP client knows only by its full name. The client reads the environment
        # again whenever it reconnects, so the change has to be made there.
        scheme, _, address = os.environ[name].partition("://")
        if scheme.lower() == "socks":
            os.environ[name] = f"socks5h://{address}"
    try:
        get_session()
    except Exception as error:  # a bad address, an unknown scheme and a missing package each have their own type
        if not names or isinstance(error, OSError):
            raise
        raise ModelUnreachableError(
            f"Can't use the proxy that {' or '.join(names)} names ({type(error).__name__}).",
            "Give it as http://, https://, socks5:// or socks5h://HOST:PORT, and check NO_PROXY. "
            "SOCKS needs the socksio package.",
        ) from None


@contextmanager
def talking_to_hub(model: str, revision: str | None) -> Iterator[None]:
    """Wraps every use of the network, so that any failure is a `UserError`."""
    try:
        _prepare_proxy()
        yield
    except UserError:
        raise
    except Exception as error:  # the HTTP and Xet clients beneath raise types of their own
        raise _hub_failure(error, model, revision) from error


def retrying(request: Callable[[], _Result]) -> _Result:
    """Asks again while the Hub says that it is busy. A failed connection is not retried, so being offline is quick."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    for usual_wait in _WAITS_SECONDS:
        try:
            return request()
        except HfHubHTTPError as error:
            status, headers = error.response.status_code, error.response.headers
            wait = usual_wait
            if (asked := headers.get("Retry-After", "")).isdecimal():
                wait = int(asked)
            elif status == 429 and (limit := parse_ratelimit_headers(headers)):
                wait = limit.reset_in_seconds
            if not _is_busy(status) or wait > _LONGEST_WAIT_SECONDS:
                raise
            logging.getLogger("llama_wizard").warning("The Hub answered HTTP %d. Trying again in %d s.", status, wait)
            time.sleep(wait)
    return request()
