"""The node's power from its BMC, through Redfish. The HTTP modules are imported only when it is read."""

import base64
import json
import os
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from autotune.errors import MachineError
from autotune.hardware.node_meter import BackgroundMeter, LastingMeterError, NodeMeter

if TYPE_CHECKING:
    import ssl

_URL, _CA_FILE = "AUTOTUNE_REDFISH", "AUTOTUNE_REDFISH_CA_FILE"
_USER, _PASSWORD = "AUTOTUNE_REDFISH_USER", "AUTOTUNE_REDFISH_PASSWORD"
LOGIN_VARIABLES = (_USER, _PASSWORD)
_TIMEOUT_S = 10.0
_LARGEST_ANSWER = 1 << 20
_MOST_REDIRECTS = 3


def configured() -> NodeMeter | None:
    """Build the meter that AUTOTUNE_REDFISH names: the URL of a BMC, a chassis, or a resource with its power."""
    if not (url := os.environ.get(_URL, "").strip()):
        return None
    user, password = (os.environ.get(name, "") for name in LOGIN_VARIABLES)
    service = _Service(url, user, password, os.environ.get(_CA_FILE) or None)
    return BackgroundMeter("Redfish", 1.0, service.fetch_w, period_s=0.5)


def _field(document: Any, *keys: str | int) -> Any:
    """The value under these keys, or None where the document has another form."""
    try:
        for key in keys:
            document = document[key]
    except (LookupError, TypeError):
        return None
    return document


def _watts_in(document: Any) -> float | None:
    """Reads a Power resource, or the EnvironmentMetrics that replaces it in newer services."""
    found = _field(document, "PowerControl", 0, "PowerConsumedWatts"), _field(document, "PowerWatts", "Reading")
    return next((float(watts) for watts in found if type(watts) in (int, float)), None)


def _origin(url: str) -> tuple[str, int] | None:
    """The host and port of an HTTPS URL with no login in it. None for anything else."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme == "https" and "@" not in url
        return (parts.hostname, parts.port or 443) if usable and parts.hostname else None
    except ValueError:
        return None


class _Service:
    """One BMC. Every request goes to the configured host and port, whatever its answers and any proxy setting say."""

    def __init__(self, url: str, user: str, password: str, ca_file: str | None) -> None:
        self._url, self._origin, self._ca_file = url, _origin(url), ca_file
        self._headers = {"Accept": "application/json"}
        if user:
            self._headers["Authorization"] = f"Basic {base64.b64encode(os.fsencode(f'{user}:{password}')).decode()}"

    def fetch_w(self) -> float:
        if (watts := _watts_in(self._get(self._power_link))) is None:
            raise MachineError(f"Redfish gives no power reading now. Check the BMC's sensors, or unset {_URL}.")
        return watts

    @cached_property
    def _power_link(self) -> str:
        """Finds the one resource that gives the node's watts."""
        if not self._origin:
            raise LastingMeterError(f"{_URL} must look like https://HOST. The login goes in {_USER} and {_PASSWORD}.")
        path = urlsplit(self._url).path
        if path.rstrip("/") in ("", "/redfish", "/redfish/v1"):
            path = "/redfish/v1/Chassis"
        members = _field(self._get(path), "Members")
        chassis = [_field(member, "@odata.id") for member in members] if isinstance(members, list) else [path]
        links = [link for each in chassis if isinstance(each, str) and (link := self._power_link_of(each))]
        if not links:
            raise MachineError(f"Redfish has no power reading under {path}. Put the node's chassis in {_URL}.")
        if len(links) > 1:
            raise LastingMeterError(f"Redfish has several meters: {', '.join(links)}. Add the node's path to {_URL}.")
        return links[0]

    def _power_link_of(self, chassis: str) -> str | None:
        if _watts_in(document := self._get(chassis)) is not None:
            return chassis
        links = (_field(document, name, "@odata.id") for name in ("EnvironmentMetrics", "Power"))
        return next((link for link in links if isinstance(link, str) and _watts_in(self._get(link))), None)

    def _get(self, link: str) -> Any:
        """The JSON document behind a link, or None when there is no such resource."""
        for _ in range(1 + _MOST_REDIRECTS):
            status, location, body = self._request(link)
            if not (300 <= status < 400 and location):
                break
            link = location
        if status in (401, 403):
            raise LastingMeterError(f"Redfish refused the login (HTTP {status}). Check {_USER} and {_PASSWORD}.")
        if status == 404:
            return None
        if status != 200:
            raise MachineError(f"Redfish answered with HTTP {status}. Check {_URL}, and the BMC.")
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise MachineError(f"The answer from {_URL} is not JSON. Check that it names a Redfish service.") from None

    def _request(self, link: str) -> tuple[int, str | None, bytes]:
        """Sends one GET, and returns the status, the Location header and the body."""
        import http.client
        import ssl

        try:
            url = urljoin(self._url, link)
            if not self._origin or _origin(url) != self._origin:
                raise LastingMeterError(f"Redfish points to another host, which is not followed. Correct {_URL}.")
            with closing(http.client.HTTPSConnection(*self._origin, timeout=_TIMEOUT_S, context=self._tls)) as bmc:
                bmc.request("GET", urlsplit(url).path, headers=self._headers)
                answer = bmc.getresponse()
                return answer.status, answer.getheader("Location"), answer.read(_LARGEST_ANSWER)
        except ssl.SSLCertVerificationError as error:
            raise LastingMeterError(
                f"The BMC's certificate is not trusted ({error.verify_message}). "
                f"Name its authority's PEM file in {_CA_FILE}, and use the certificate's host name in {_URL}."
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__  # the text could quote the request
            raise MachineError(f"Redfish cannot be reached ({cause}). Check {_URL}, and the network.") from None

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        import ssl

        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise LastingMeterError(f"{_CA_FILE} cannot be loaded ({error.strerror}). Name a PEM file.") from None
