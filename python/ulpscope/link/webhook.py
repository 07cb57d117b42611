"""Posts JSON to the URL of `--notify`. The URL is a secret, so no error message quotes it."""

import json
import threading
import urllib.error
import urllib.request
from http import HTTPStatus

from ..core.log import Json

_TIMEOUT_SECONDS = 5.0
_RETRY_SECONDS = (1.0, 4.0)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would repeat the request as a GET with no body, and report success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def post(url: str, body: Json, exiting: threading.Event) -> str | None:
    """Posts, and tries again after an error that may pass. Returns why it failed, if it did.

    Once the process is exiting, there is no time to wait between tries.
    """
    data = json.dumps(body).encode()
    problem, may_pass = _post_once(url, data)
    for seconds in _RETRY_SECONDS:
        if may_pass:
            exiting.wait(seconds)
            problem, may_pass = _post_once(url, data)
    return problem


def _post_once(url: str, data: bytes) -> tuple[str | None, bool]:
    try:
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        is_busy = error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= 500
        return f"the server answered {error.code}", is_busy
    except Exception as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        # After a timeout the message may have arrived, so it is not sent again.
        return type(cause).__name__, isinstance(cause, ConnectionError)
    return None, False
