"""Validating the addresses of other systems, as an administrator types them."""

from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from bloodfilm.domain.errors import BloodfilmError


def _split_url(url: str) -> SplitResult | None:
    """Return None unless `url` has a valid host and port, and no credentials, query or fragment."""
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.hostname.encode("idna") and parts.port != 0
    except ValueError:
        return None
    has_extras = "@" in parts.netloc or parts.query or parts.fragment or " " in url or not url.isprintable()
    return parts if is_valid and not has_extras else None


def parse_socket_address(address: str) -> tuple[str, int]:
    """Return the host and port of `HOST:PORT` or `[IPv6]:PORT`."""
    parts = _split_url(f"//{address}")
    if not parts or not parts.hostname or not parts.port or parts.path:
        raise BloodfilmError(f"{address!r} must be a host and a port, such as 192.168.1.20:2575")
    return parts.hostname, parts.port


def check_base_url(url: str) -> None:
    if not (parts := _split_url(url)) or parts.scheme not in ("http", "https"):
        raise BloodfilmError("the address must be a base URL without a password, such as https://lis.example.org/fhir")


def check_external_directory(path: str, output_directory: Path | None) -> None:
    """Raise BloodfilmError unless `path` is the absolute path of an existing directory outside `output_directory`."""
    if not Path(path).is_absolute() or not Path(path).is_dir():
        raise BloodfilmError(
            f"{path!r} must be the full path of an existing folder on the computer that runs bloodfilm"
        )
    if output_directory and Path(path).resolve().is_relative_to(output_directory.resolve()):
        raise BloodfilmError(f"{path} is inside the workspace; choose a folder outside it")
