"""How the client proves who it is, and checks who the daemon is. Unix sockets use none of it."""

import ipaddress
import itertools
import os
import warnings
from dataclasses import dataclass, fields
from pathlib import Path

import grpc

from quantd._errors import InvalidArgumentError

PathName = str | os.PathLike[str] | None


def default_address() -> str:
    return os.environ.get("QUANTD_SERVER") or "127.0.0.1:7470"


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def read_tokens(path: Path) -> list[str]:
    """One on each line. A comment starts with a # that begins a word."""
    tokens = []
    for number, line in enumerate(path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n"), 1):
        words = list(itertools.takewhile(lambda word: not word.startswith(b"#"), line.split()))
        if not all(0x20 < byte < 0x7F for byte in b" ".join(words)):
            raise InvalidArgumentError(
                f"{path}, line {number}: a token must be printable ASCII, with no spaces"
            )
        tokens += [word.decode() for word in words]
    if not tokens:
        raise InvalidArgumentError(f"{path} holds no token")
    return tokens


@dataclass
class Credentials:
    tls_ca: PathName = None
    tls_cert: PathName = None
    tls_key: PathName = None
    tls_server_name: str | None = None
    token_file: PathName = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            setattr(self, name, getattr(self, name) or os.environ.get(f"QUANTD_{name.upper()}"))
        self._token = ""

    def open(self, address: str, options: list[tuple[str, object]]) -> grpc.Channel:
        """Any of the TLS settings turns TLS on, and so does a token that would leave this host."""
        files = [self.tls_ca, self.tls_key, self.tls_cert]
        tls = any([*files, self.tls_server_name, self.token_file and not _is_loopback(address)])
        if address.startswith("unix:") or not tls:
            return grpc.insecure_channel(address, options)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidArgumentError("tls_cert and tls_key go together")
        if self.tls_server_name:
            options = [*options, ("grpc.ssl_target_name_override", self.tls_server_name)]
        contents = [Path(path).read_bytes() if path else None for path in files]
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(*contents), options)

    def metadata(self, address: str) -> list[tuple[str, str]]:
        """The token is read for each call, so that its file can be replaced.

        While the file cannot be read or makes no sense, the token stays as it was.
        """
        if not self.token_file or address.startswith("unix:"):
            return []
        try:
            self._token = read_tokens(Path(self.token_file))[0]
        except (OSError, InvalidArgumentError) as error:
            if not self._token:
                raise
            warnings.warn(f"{error}; the token stays as it was", stacklevel=1)
        return [("authorization", f"Bearer {self._token}")]
