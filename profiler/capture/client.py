"""Single requests to a server on loopback."""

import httpx

from profiler.engines.base.launch import Call

_DOCUMENT_TIMEOUT_S = 30


class Client:
    def __init__(self, url: str) -> None:
        # No proxy may stand in between, and loading certificates would only cost time.
        self._http = httpx.Client(base_url=url, trust_env=False, verify=False)

    def close(self) -> None:
        self._http.close()

    def answers(self, path: str, timeout_s: float) -> bool:
        try:
            return self._http.get(path, timeout=timeout_s).is_success
        except httpx.HTTPError:
            return False

    def fetch(self, call: Call) -> str:
        """Raises ConnectionError with the reason."""
        method = "GET" if call.body is None else "POST"
        try:
            response = self._http.request(
                method, call.path, json=call.body, timeout=_DOCUMENT_TIMEOUT_S
            )
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise ConnectionError(f"{call.path} failed: {cause}") from error
        if not response.is_success:
            raise ConnectionError(f"{call.path} answered HTTP {response.status_code}")
        return response.text
