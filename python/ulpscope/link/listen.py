"""The socket that `--listen` opens for editors on other machines, and its TLS settings."""

import hashlib
import re
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Listen:
    address: str
    certificate: str | None = None
    key: str | None = None  # unless it is in the certificate's file

    def check(self) -> None:
        """Raises ValueError for a bad address or file, so that it shows before training."""
        self._host_and_port()
        self.tls()

    def bind(self) -> tuple[socket.socket, str]:
        """Returns the socket and its URL. If another rank has the port, any free one is used."""
        host, port = self._host_and_port()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            bound = socket.create_server((host, port), family=family)
        except OSError:
            bound = socket.create_server((host, 0), family=family)
        name = socket.gethostname() if host in ("0.0.0.0", "::") else host
        name = f"[{name}]" if ":" in name else name
        return bound, f"{'wss' if self.certificate else 'ws'}://{name}:{bound.getsockname()[1]}"

    def tls(self) -> ssl.SSLContext | None:
        if self.certificate is None:
            if self.key:
                raise ValueError("A TLS key needs its certificate. Give that too.")
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            # With no password of ours, OpenSSL would wait for one on the terminal.
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            files = " and ".join(filter(None, (self.certificate, self.key)))
            raise ValueError(
                f"Cannot use {files} for TLS ({error.strerror}). It takes a certificate and its "
                "key, in PEM, with no password."
            ) from None
        return context

    def fingerprint(self) -> str | None:
        """Returns the certificate's SHA-256, which lets an editor verify it without a CA."""
        text = Path(self.certificate).read_text(errors="replace") if self.certificate else ""
        first = _CERTIFICATE.search(text)
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(first[0])).hexdigest() if first else None

    def _host_and_port(self) -> tuple[str, int]:
        parts = _ADDRESS.fullmatch(self.address)
        if not parts or self.address.isdecimal() or int(parts["port"] or 0) > 65535:
            raise ValueError(
                f"Cannot listen on {self.address!r}. Give HOST or HOST:PORT, such as 0.0.0.0:7331."
            )
        return parts["v6"] or parts["host"], int(parts["port"] or 0)
