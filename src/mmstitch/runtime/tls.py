"""TLS from PEM files, which are checked at start-up."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mmstitch.errors import SetupError

if TYPE_CHECKING:  # `import mmstitch` loads this module, and no gRPC
    import grpc

SYSTEM_ROOTS = "system"  # in place of a CA file

FileName = str | Path | None


@dataclass(frozen=True)
class Tls:
    """The PEM files for one end of a TLS connection.

    Without `ca`, a client trusts the public authorities, and a server asks for no certificate.
    """

    ca: FileName = None  # what the other end's certificate must be signed by
    cert: FileName = None
    key: FileName = None


def tls_from_flags(ca: FileName, cert: FileName, key: FileName) -> Tls | None:
    if not (ca or cert or key):
        return None
    return Tls(None if ca == SYSTEM_ROOTS else ca, cert, key)


def server_context(tls: Tls) -> ssl.SSLContext:
    if not tls.cert:
        raise SetupError("a server needs --tls-cert and --tls-key for TLS")
    return _context(tls, ssl.PROTOCOL_TLS_SERVER)


def server_credentials(tls: Tls) -> "grpc.ServerCredentials":
    import grpc

    server_context(tls)  # only to check the files
    pair = (_read(tls.key) or b"", _read(tls.cert) or b"")
    return grpc.ssl_server_credentials([pair], _read(tls.ca), require_client_auth=bool(tls.ca))


def channel_credentials(tls: Tls) -> "grpc.ChannelCredentials":
    import grpc

    _context(tls, ssl.PROTOCOL_TLS_CLIENT)  # only to check the files
    return grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))


def _context(tls: Tls, protocol: int) -> ssl.SSLContext:
    """Load the files, or raise SetupError. gRPC would take a bad one, and fail every handshake."""
    if bool(tls.cert) != bool(tls.key):
        raise SetupError(f"TLS takes a certificate with its key, not {tls.cert or tls.key} alone")
    context = ssl.SSLContext(protocol)
    try:
        files = f"{tls.cert} and {tls.key} as a PEM certificate and its unencrypted key"
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
        files = f"{tls.ca} as PEM certificates"
        if tls.ca:
            context.load_verify_locations(tls.ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise SetupError(f"cannot use {files}: {error.strerror}") from None
    return context


def _read(name: FileName) -> bytes | None:
    return Path(name).read_bytes() if name else None
