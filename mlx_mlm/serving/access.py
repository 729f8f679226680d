"""Who may call the server: the address that it listens on, its key, and the refusal of web pages."""

import hashlib
import hmac
import ipaddress
import logging
import re
import socket
from collections.abc import Mapping

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.serving.bodies import Refusal
from mlx_mlm.serving.settings import KEY_VARIABLE, AccessOptions

log = logging.getLogger(__name__)

# Names that no web site can own. The last is this machine, as Docker's containers call it.
_OWN_HOST = re.compile(r"([\d.]+|\[[\da-f:.]+\]|([\w-]+\.)*localhost\.?|host\.docker\.internal)(:\d+)?", re.IGNORECASE)


class Access:
    def __init__(self, settings: AccessOptions) -> None:
        self._settings = settings
        key = settings.key()
        self._digest = _digest(key) if key else None
        try:
            # IPv4 comes first, because a client may try only that for localhost.
            found = min(socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            raise MlxMlmError(f"--host {settings.host!r} is not an address. Give one such as 127.0.0.1.") from None
        self._family, self._address = found[0], found[4]
        self._is_loopback = ipaddress.ip_address(self._address[0]).is_loopback
        if not (self._is_loopback or key or settings.allow_no_key):
            raise MlxMlmError(
                f"With --host {settings.host}, other machines could use the model. Give --api-key, or set "
                f"{KEY_VARIABLE}. To answer anyone, add --allow-no-key."
            )

    def listen(self) -> socket.socket:
        try:
            listener = socket.create_server(self._address, family=self._family)
        except OSError as error:
            place = f"{self._settings.host}, port {self._settings.port}"
            reason = str(error.strerror).partition(" (")[0]
            raise MlxMlmError(
                f"The server cannot listen on {place}: {reason}. Give another --port or --host."
            ) from None
        if not self._is_loopback:
            log.warning("Texts and the key cross the network unencrypted. Use a proxy with TLS unless you trust it.")
        return listener

    def origin(self, headers: Mapping[str, str]) -> str | None:
        """The origin of the web page that sent the request, if one did. One that is not allowed is refused.

        A browser names the origin in every POST. It may not in a GET from a site that has pointed its own name at this
        machine, but then Host has that name.
        """
        origin = headers.get("Origin")
        if origin is not None and origin not in self._settings.allow_origin:
            raise Refusal(403, "Web pages may not call this server. To let one, start it with --allow-origin URL.")
        if self._is_loopback and not self._digest and not _OWN_HOST.fullmatch(headers.get("Host", "localhost")):
            raise Refusal(403, "Call this server as localhost or 127.0.0.1. For another name, start it with --api-key.")
        return origin

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self._digest:
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(given.strip()), self._digest) or scheme.lower() != "bearer":
                raise Refusal(401, "The key is missing or wrong. Send the header Authorization: Bearer KEY.")


def _digest(key: str) -> bytes:
    """Digests have one length, so the time to compare them does not show the length of the key."""
    return hashlib.sha256(key.encode("utf-8", "surrogateescape")).digest()
