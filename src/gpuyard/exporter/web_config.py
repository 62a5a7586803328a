"""TLS and logins, from the web config file that Prometheus's exporters share."""

import base64
import hmac
import os
import re
import ssl
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal

import bcrypt
from msgspec import Struct

from gpuyard.formats.document import Document
from gpuyard.host.files import read_text
from gpuyard.model.errors import BadInput

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
_BCRYPT_READS_BYTES = 72
_CLIENT_CHECKS = {
    "NoClientCert": ssl.CERT_NONE,
    "RequestClientCert": ssl.CERT_NONE,  # which accepts any certificate, and none
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}


class _ServerTls(Struct, frozen=True, forbid_unknown_fields=True):
    cert_file: str
    key_file: str
    client_auth_type: str = "NoClientCert"
    client_ca_file: str | None = None
    min_version: Literal["TLS12", "TLS13"] = "TLS12"


class _File(Struct, frozen=True, forbid_unknown_fields=True):
    """A key that is not obeyed is refused, since it may be there to keep someone out."""

    tls_server_config: _ServerTls | None = None
    basic_auth_users: dict[str, str] = {}


class WebConfig:
    """A checked file. Paths in it are relative to its folder."""

    def __init__(self, path: str) -> None:
        document = Document(read_text(path), path)
        file = document.convert(_File)
        self._folder, self._tls = Path(path).parent, file.tls_server_config
        self._hashes = {
            user.encode(): text.encode() for user, text in file.basic_auth_users.items()
        }
        self._key, self._admitted = os.urandom(32), set[bytes]()
        self._checking = threading.Lock()
        self._loaded: tuple[list[int], ssl.SSLContext] | None = None
        for user, text in file.basic_auth_users.items():
            if not _BCRYPT.fullmatch(text):
                problem = f"the password of {user} is no bcrypt hash. Make one: htpasswd -nB USER"
                raise document.error(problem, "basic_auth_users", user)
        if not self._tls:
            return
        check = _CLIENT_CHECKS.get(self._tls.client_auth_type)
        if check is None or (check == ssl.CERT_NONE) == bool(self._tls.client_ca_file):
            raise document.error(
                "client_ca_file goes with a client_auth_type of RequireAndVerifyClientCert or "
                "VerifyClientCertIfGiven. Give both, or neither.",
                "tls_server_config",
            )
        try:
            self._load(self._tls)
        except (OSError, ValueError) as error:
            raise BadInput(
                f"{path}: cannot load its certificate, key or CA: {error}.\n"
                "They must be PEM files, and the key the certificate's own, with no password."
            ) from None

    @property
    def has_tls(self) -> bool:
        """Whether to speak HTTPS."""
        return self._tls is not None

    def context(self) -> ssl.SSLContext:
        """With the files as they are now; in the midst of a renewal, as they were."""
        assert self._tls and self._loaded
        with suppress(OSError, ValueError):
            self._load(self._tls)
        return self._loaded[1]

    def admits(self, authorization: str) -> bool:
        """Whether a request with this header may pass. bcrypt is slow, so a pass is remembered."""
        if not self._hashes:
            return True
        scheme, _, encoded = authorization.partition(" ")
        try:
            user, _, password = base64.b64decode(encoded).partition(b":")
        except ValueError:
            return False
        password = password[:_BCRYPT_READS_BYTES]
        digest = hmac.digest(self._key, user + b":" + password, "sha256")
        if scheme.lower() != "basic":
            return False
        if digest in self._admitted:
            return True
        # An unknown user takes as long as a known one.
        expected = self._hashes.get(user) or next(iter(self._hashes.values()))
        with self._checking:
            if not (bcrypt.checkpw(password, expected) and user in self._hashes):
                return False
        self._admitted.add(digest)
        return True

    def _load(self, tls: _ServerTls) -> None:
        names = filter(None, (tls.cert_file, tls.key_file, tls.client_ca_file))
        certificate, key, *authority = paths = [self._folder / name for name in names]
        stamps = [path.stat().st_mtime_ns for path in paths]
        if self._loaded and self._loaded[0] == stamps:
            return
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        newest_only = tls.min_version == "TLS13"
        context.minimum_version = ssl.TLSVersion.TLSv1_3 if newest_only else ssl.TLSVersion.TLSv1_2
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would prompt
        context.verify_mode = _CLIENT_CHECKS[tls.client_auth_type]
        for path in authority:
            context.load_verify_locations(path)
        self._loaded = (stamps, context)
