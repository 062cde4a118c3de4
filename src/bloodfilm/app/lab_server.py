"""The HTTPS server of `bloodfilm serve`, for a lab's staff and phones."""

import ipaddress
import socket
import ssl
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware

from bloodfilm.app.access import SecurityMiddleware
from bloodfilm.app.api import ROUTES, SERVE_ROUTES
from bloodfilm.app.server import WorkspaceServer, build_page_routes
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.addresses import parse_socket_address
from bloodfilm.services.analysis.workers import count_cpus
from bloodfilm.services.staff.sessions import SessionManager

PATH_PREFIX = "lab"  # in place of the token of `bloodfilm app`
MAX_ANALYSIS_THREADS = 8  # one core is always left for the other people's requests


def _format_url_host(host_name: str) -> str:
    return f"[{host_name}]" if ":" in host_name else host_name


def choose_host_name(host: str, host_name: str | None) -> str:
    """Return the name by which other devices reach a server that listens on `host`."""
    name = (host_name or host).strip().lower()
    with suppress(ValueError):
        name = "" if ipaddress.ip_address(name).is_unspecified else name
    if not name or not host.strip():
        raise BloodfilmError(f"--host {host!r} is no address that a phone can open; give one, or add --name")
    try:
        parse_socket_address(f"{_format_url_host(name)}:443")
    except BloodfilmError as error:
        raise BloodfilmError(f"{name!r} must be a host name or IP address, without https:// or a port") from error
    return name


def check_certificate(certificate_path: Path, key_path: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path, password="")
    except ssl.SSLError as error:
        raise BloodfilmError(
            f"cannot use the certificate {certificate_path}: it and its key must match, be PEM files, "
            "and have no passphrase"
        ) from error


@contextmanager
def open_lab_server(
    workspace: Workspace, host: str, port: int, host_name: str, certificate_path: Path, key_path: Path | None = None
) -> Generator[WorkspaceServer]:
    """Yield a server that listens on `host` and `port`, and set `workspace.public_url`. It responds once it is run."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BloodfilmError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        workspace.public_url = f"https://{_format_url_host(host_name)}:{listener.getsockname()[1]}"
        workspace.sessions = SessionManager(workspace.store)
        workspace.analysis_queue.worker_count = min(max(1, count_cpus() - 1), MAX_ANALYSIS_THREADS)
        workspace.worklist.load_rows()  # so that nobody waits for a large archive's first load
        prefix = f"/{PATH_PREFIX}/api"
        api = [route for routes in (*ROUTES, *SERVE_ROUTES) for route in routes.build_routes(workspace, prefix)]
        app = Starlette(routes=[*api, *build_page_routes(PATH_PREFIX)], middleware=[Middleware(SecurityMiddleware)])
        yield WorkspaceServer(workspace, listener, app, certificate_path, key_path)
