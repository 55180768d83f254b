"""Opens the socket that `aiodag serve` listens on, and sets up its TLS."""

import ipaddress
import socket
import ssl
from pathlib import Path
from typing import NoReturn

from aiodag_server.errors import UsageError

_LONGEST_MILLISECONDS = 2**31 - 1
_MOST_UNSENT_BYTES = 256 << 10


def reserve_port(host: str, port: int, stall_timeout: float) -> socket.socket:
    """Bind the port. The command does this before anything slow, so that a taken port is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address[:2], family=family, dualstack_ipv6=both)
    except OSError as error:
        raise UsageError(f"cannot listen on {host} port {port}: {error.strerror}. Try --port or --host") from None
    # Connections inherit these options.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        # The kernel would otherwise take megabytes for each slow reader, and report progress only as rarely.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Otherwise one that is never read keeps its unsent reply for ever, even once closed.
        milliseconds = int(min(1 + 1000 * stall_timeout, _LONGEST_MILLISECONDS))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def exposure_warning(address: str, has_key: bool) -> str | None:
    if has_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"warning: listening on {address} with no API key, so whoever can reach it can run the graphs. Set --api-key"


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Without `key`, the certificate's file holds the key too."""
    if certificate is None:
        if key is not None:
            raise UsageError("--tls-key needs --tls-cert")
        return None
    for flag, path in (("--tls-cert", certificate), ("--tls-key", key or certificate)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise UsageError(f"cannot read {flag} {path}: {error.strerror}") from None

    def refuse_to_prompt() -> NoReturn:
        raise UsageError(f"the key in {key or certificate} is encrypted: decrypt it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise UsageError(f"the key in {key or certificate} is not that of the certificate {certificate}") from None
        raise UsageError(
            f"--tls-cert {certificate} must be a PEM certificate, and --tls-key {key or '(not given)'} its PEM key"
            + (f": {error.reason}" if error.reason else "")
        ) from None
    return context
