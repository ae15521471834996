"""Where a server is, and which key, if any, is meant for it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from untuned.errors import InputError

OPENAI_URL = "https://api.openai.com/v1"
# Each key's variable, the variable that says which URL it is for, and that URL's default.
_KEYS = (
    ("UNTUNED_REMOTE_KEY", "UNTUNED_URL", ""),
    ("OPENAI_API_KEY", "OPENAI_BASE_URL", OPENAI_URL),
)
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True)
class Address:
    """A server's URL in one spelling, so that two of them can be compared."""

    api: str
    """Where the OpenAI-style routes are. It usually ends in /v1."""
    host: str

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Accepts the server's root, its /v1, or a whole endpoint."""
        if re.search(r"[@?#]", url):
            # Not quoted, as it may hold a secret; and URLs are saved with results.
            raise InputError(
                "A server's URL cannot hold a password or a query. Put keys in the environment."
            )
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            host, usual = parts.hostname or "", _DEFAULT_PORTS[parts.scheme]
            port = "" if parts.port in (None, usual) else f":{parts.port}"
            if not re.fullmatch(r"[\w.:-]+", host) or not host.encode("idna"):
                raise ValueError(host)
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{url!r} is not a server's URL. Write it like http://127.0.0.1:8000."
            ) from error
        path, is_endpoint = re.subn(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
        if not (is_endpoint or re.search(r"/v\d", path)):
            path = re.sub(r"/api/generate$", "", path) + "/v1"
        name = f"[{host}]" if ":" in host else host
        return cls(f"{parts.scheme}://{name}{port}{path}", host)

    @property
    def root(self) -> str:
        """Where the server's own routes are."""
        return self.api.removesuffix("/v1")

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", self.host))

    def key_variable(self) -> str | None:
        """The environment variable whose key was set for this very URL."""
        for key, url, default in _KEYS:
            meant_for = os.environ.get(url) or default
            if os.environ.get(key) and meant_for and Address.parse(meant_for) == self:
                return key
        return None


def read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]+", key):
        # A key given in place of its variable's name must not be printed.
        name = variable if re.fullmatch(r"[A-Z][A-Z0-9_]*", variable) else "that was named"
        raise InputError(
            f"The environment variable {name} holds no usable key. "
            "Set it to the server's key, in ASCII with no spaces."
        )
    return key
