"""Who may use the server. Any web page can make a browser send it requests, even on loopback."""

import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers

from specformer_jax.errors import SpecformerError
from specformer_jax.serve.errors import ApiError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_DEFAULT_PORT = re.compile(r"(http://.+):80|(https://.+):443")
_PORT = re.compile(r":\d*$")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    # A proxy in front checks the clients.
    no_auth: bool = False
    allowed_origins: tuple[str, ...] = ()
    # The name under which the server listens.
    host: str = "localhost"

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise SpecformerError("The API key must be ASCII text with no spaces, and not empty.")
        if self.api_key is not None and self.no_auth:
            raise SpecformerError(
                "--no-auth is given, and so is a key, by --api-key or SPECFORMER_API_KEY. Keep one."
            )

    @property
    def is_local_only(self) -> bool:
        return self.api_key is None and not self.no_auth

    def check_address(self, address: str) -> None:
        if self.is_local_only and not _is_loopback(address):
            raise SpecformerError(
                f"With --host {self.host}, anyone who can reach this machine could use the model. "
                "Set --api-key, or --no-auth if a proxy in front checks the clients."
            )

    def check_sender(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _PORT.sub("", host).strip("[]")
        # A page whose own name has been pointed at loopback sends no foreign origin.
        if self.is_local_only and not (_is_loopback(name) or name == self.host.lower()):
            raise ApiError(
                403,
                "The Host header names another machine. Call the server as localhost, or start it "
                "with --api-key, or with --no-auth behind a proxy.",
                code="host_not_allowed",
            )
        if origin is None or origin.partition("://")[2] == host:
            return
        if origin not in self.allowed_origins and "*" not in self.allowed_origins:
            message = "This web page may not use the server. Name its origin in --allowed-origins."
            raise ApiError(403, message, code="origin_not_allowed")

    def check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        wanted = self.api_key.encode()
        if not any(secrets.compare_digest(key.strip().encode(), wanted) for key in keys):
            message = (
                "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY' or "
                "'x-api-key: KEY'."
            )
            raise ApiError(401, message, code="invalid_api_key")


def parse_origins(text: str) -> tuple[str, ...]:
    """A list with commas or spaces, as the origins that a browser sends."""
    origins = [origin.rstrip("/") for origin in text.lower().replace(",", " ").split()]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise SpecformerError(
                f"--allowed-origins holds {origin!r}. Give a scheme and a host for each, with "
                "commas between, such as http://localhost:3000,https://example.com, or * for all."
            )
    short = ((_DEFAULT_PORT.fullmatch(origin), origin) for origin in origins)
    return tuple(match[1] or match[2] if match else origin for match, origin in short)


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.removesuffix(".").rpartition(".")[2] == "localhost"
