"""Where the server listens, who may use it, and how much they may ask of it."""

import hmac
import ipaddress
import re
import socket
from dataclasses import dataclass, field

from untuned.errors import InputError

_HOST = re.compile(r"(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.ASCII | re.IGNORECASE)
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Access:
    """The server's own options. A combination that would leave it open is refused."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    queue: int = 64
    """Most requests in progress, being answered or waiting."""
    read_only: bool = False

    def __post_init__(self) -> None:
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("The API key must be printable ASCII with no spaces. Choose another.")
        if not (self.api_key or _is_loopback(self.host)):
            raise InputError(
                f"Listening on '{self.host}' lets other machines in, so it needs an API key. "
                "Set UNTUNED_API_KEY, or leave out --host."
            )
        for name in self.allowed_hosts:
            if not _name(name):
                raise InputError(f"--allow-host takes a name such as chat.example, not '{name}'.")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(
                    "--allow-origin takes a lower-case scheme and host with no path, such as "
                    f"http://localhost:3000, not '{origin}'."
                )

    def knows_host(self, header: str) -> bool:
        """Whether a Host header names us. Another name may be a web page's, pointed at us."""
        name = _name(header)
        if _is_loopback(name) or name in map(_name, self.allowed_hosts):
            return True
        if _is_loopback(self.host) or not name:
            return False
        machine = socket.gethostname().lower()
        return bool(_address(name)) or name in (self.host.lower(), machine, f"{machine}.local")

    def accepts(self, authorization: str) -> bool:
        if not self.api_key:
            return True
        scheme, _, key = authorization.partition(" ")
        matches = hmac.compare_digest(key.strip().encode(), self.api_key.encode())
        return scheme.lower() == "bearer" and matches


def _name(host: str) -> str:
    match = _HOST.fullmatch(host)
    return match["name"].strip("[]").lower() if match else ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name.lower() == "localhost"
