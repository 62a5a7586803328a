"""Asking a Prometheus server, with errors that say what to do."""

from typing import Any

import httpx

from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.usage.http_config import client_options

Labels = dict[str, str]


class Prometheus:
    """Instant queries against one server. Credentials in the URL are sent, and never shown.

    `warnings` are those of its answers so far, such as that a remote store did not answer.
    """

    def __init__(self, url: str, timeout_s: float, config_file: str | None = None) -> None:
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise BadInput("--prometheus takes a URL, such as http://localhost:9090.")
        self._shown = str(address.copy_with(userinfo=b""))
        self._timeout_s = timeout_s
        self.warnings: set[str] = set()
        options = client_options(config_file) if config_file else {}
        self._client = httpx.Client(base_url=address, timeout=timeout_s, **options)

    def close(self) -> None:
        """Close its connections."""
        self._client.close()

    def query(self, expression: str, at: float) -> list[tuple[Labels, float]]:
        """Each series of the result, with its value."""
        form = {"query": expression, "time": f"{at:.3f}", "timeout": f"{self._timeout_s:.3f}"}
        try:
            answer = self._client.post("api/v1/query", data=form)
            body: Any = answer.json()
            if body["status"] == "success":
                # Some releases put their remarks on a query's style here too.
                said = map(str, body.get("warnings") or ())
                self.warnings.update(one for one in said if not one.startswith("PromQL info"))
                return [(row["metric"], float(row["value"][1])) for row in body["data"]["result"]]
            if body["errorType"] == "timeout":
                raise self._too_slow()
            raise GpuyardError(
                f"Prometheus at {self._shown} refused a query: {body['error']}.\n"
                "If that is a limit, try a shorter --since, or raise --query.max-samples there."
            )
        except httpx.ReadTimeout:
            raise self._too_slow() from None
        except httpx.HTTPError as error:
            raise GpuyardError(
                f"cannot reach Prometheus at {self._shown}: {error}.\n"
                "Check the URL, and that the server is up. A private CA needs --http-config-file."
            ) from None
        except (ValueError, KeyError, TypeError, IndexError):
            raise GpuyardError(
                f"{self._shown} answered {answer.status_code} {answer.reason_phrase}, not as "
                "Prometheus's query API does.\nGive the server's base URL, and --http-config-file "
                "if it asks for a login."
            ) from None

    def _too_slow(self) -> GpuyardError:
        return GpuyardError(
            f"Prometheus at {self._shown} gave no answer in {self._timeout_s:g} s.\n"
            "Try a shorter --since, or a longer --timeout."
        )
