"""Downloads the images and videos that rows give as URLs."""

import re
import ssl
import time
from functools import cache

import httpx

from tigon.errors import TigonError

MAX_DOWNLOAD_BYTES = 256 * 2**20
MAX_DOWNLOAD_SECONDS = 600
RETRY_DELAYS_SECONDS = (1, 4)
_SILENCE_SECONDS = 30
_TEMPORARY_STATUSES = frozenset((408, 429, 500, 502, 503, 504))
_TEMPORARY_ERRORS = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError)


class _TemporaryError(TigonError):
    """The same request may succeed a little later."""


def without_secrets(url: str) -> str:
    """A URL as messages show it. Its user information and its query often hold a password or a signature."""
    return re.sub(r"\?.*", "?...", re.sub(r"//[^/]*@", "//", url, count=1), flags=re.DOTALL)[:200]


def download(url: str, noun: str) -> bytes:
    what = f"the {noun} {without_secrets(url)!r}"
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return _download_once(url, what)
        except _TemporaryError:
            time.sleep(delay)
    return _download_once(url, what)


def _download_once(url: str, what: str) -> bytes:
    deadline, content = time.monotonic() + MAX_DOWNLOAD_SECONDS, bytearray()
    try:
        with _client().stream("GET", url) as response:
            if not response.is_success:
                failure = _TemporaryError if response.status_code in _TEMPORARY_STATUSES else TigonError
                raise failure(f"{what} cannot be fetched: the server answered {response.status_code}.")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
                    raise TigonError(
                        f"{what} is over the download limit of {MAX_DOWNLOAD_BYTES:,} bytes or "
                        f"{MAX_DOWNLOAD_SECONDS} seconds. Save it as a file and give its path."
                    )
    except (httpx.InvalidURL, UnicodeError):
        raise TigonError(f"{what} is not a valid URL.") from None  # The cause may quote a password.
    except httpx.HTTPError as error:
        failure = _TemporaryError if isinstance(error, _TEMPORARY_ERRORS) else TigonError
        raise failure(f"{what} cannot be fetched: {error}") from error
    return bytes(content)


@cache
def _client() -> httpx.Client:
    # Clusters add their own certificate authorities to the system's store, which httpx would not read.
    return httpx.Client(follow_redirects=True, timeout=_SILENCE_SECONDS, verify=ssl.create_default_context())
