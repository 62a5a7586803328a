"""TLS and a login for asking Prometheus, from the file that `promtool --http.config.file` takes."""

import ssl
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpuyard.formats.document import Document
from gpuyard.host.files import read_text
from gpuyard.model.errors import BadInput


class _ClientTls(Struct, frozen=True, forbid_unknown_fields=True):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    insecure_skip_verify: bool = False


class _Basic(Struct, frozen=True, forbid_unknown_fields=True):
    username: str
    password: str = ""
    password_file: str | None = None


class _Token(Struct, frozen=True, forbid_unknown_fields=True):
    type: str = "Bearer"
    credentials: str = ""
    credentials_file: str | None = None


class _File(Struct, frozen=True, forbid_unknown_fields=True):
    tls_config: _ClientTls | None = None
    basic_auth: _Basic | None = None
    authorization: _Token | None = None


def client_options(path: str) -> dict[str, Any]:
    """Keywords for an httpx client. Paths in the file are relative to its folder."""
    document, folder = Document(read_text(path), path), Path(path).parent
    file, options = document.convert(_File), dict[str, Any]()

    def secret(given: str, name: str | None) -> str:
        return read_text(folder / name).strip() if name else given

    if basic := file.basic_auth:
        options["auth"] = (basic.username, secret(basic.password, basic.password_file))
    if token := file.authorization:
        header = f"{token.type} {secret(token.credentials, token.credentials_file)}"
        if basic or not (header.isascii() and header.isprintable()):
            raise document.error("give one line of ASCII, and no basic_auth too.", "authorization")
        options["headers"] = {"Authorization": header}
    if file.tls_config:
        try:
            options["verify"] = _context(file.tls_config, folder)
        except (OSError, ValueError) as error:
            raise BadInput(
                f"{path}: cannot load its CA, certificate or key: {error}.\n"
                "They must be PEM files, and the key the certificate's own, with no password."
            ) from None
    return options


def _context(tls: _ClientTls, folder: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=folder / tls.ca_file if tls.ca_file else None)
    if tls.insecure_skip_verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if tls.cert_file:
        key = folder / tls.key_file if tls.key_file else None
        context.load_cert_chain(folder / tls.cert_file, key, password="")  # or OpenSSL would prompt
    return context
