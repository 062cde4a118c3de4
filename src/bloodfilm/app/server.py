"""The app's HTTP server, which serves one workspace on the loopback interface."""

import socket
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bloodfilm.app.access import Access, AccessMiddleware, listen
from bloodfilm.app.api import ROUTES
from bloodfilm.app.workspace import Workspace

PAGE_DIRECTORY = Path(__file__).with_name("page")
# Not from `mimetypes`, which on Windows can map .js to text/plain.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def _create_static_route(url_path: str, content: bytes, media_type: str) -> Route:
    async def handle_request(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return Route(url_path, handle_request)


def build_page_routes(token: str) -> list[Route]:
    files = {
        path.relative_to(PAGE_DIRECTORY).as_posix(): path
        for path in sorted(PAGE_DIRECTORY.rglob("*"))
        if path.suffix in _MEDIA_TYPES
    }
    # Preloading avoids a round trip for each level of imports.
    preloads = [
        f'<link rel="modulepreload" href="/TOKEN/{name}">'
        for name in files
        if name.endswith(".js") and not name.startswith("capture/")
    ]
    index = (
        (PAGE_DIRECTORY / "index.html")
        .read_text(encoding="utf-8")
        .replace("</head>", "\n".join([*preloads, "</head>"]))
    )
    capture_page = (PAGE_DIRECTORY / "capture.html").read_text(encoding="utf-8")
    return [
        _create_static_route("/capture", capture_page.replace("TOKEN", token).encode(), "text/html"),
        _create_static_route("/", index.replace("TOKEN", token).encode(), "text/html"),
        *(
            _create_static_route(f"/{token}/{name}", path.read_bytes(), _MEDIA_TYPES[path.suffix])
            for name, path in files.items()
        ),
    ]


class WorkspaceServer(uvicorn.Server):
    def __init__(
        self,
        workspace: Workspace,
        listener: socket.socket,
        app: Starlette,
        certificate_path: Path | None = None,
        key_path: Path | None = None,
    ) -> None:
        self._workspace = workspace
        self.listener = listener
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=3,
            ssl_certfile=certificate_path,
            ssl_keyfile=key_path,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Finish the workspace here: uvicorn then re-raises the stop signal, which may end the process at once."""
        await super().shutdown(sockets)
        self._workspace.finish()


class Server(WorkspaceServer):
    """The server of `bloodfilm app`."""

    def __init__(self, workspace: Workspace, listener: socket.socket) -> None:
        self.access = access = Access.create(workspace.id, listener.getsockname()[1])
        workspace.key = access.key
        api = [route for routes in ROUTES for route in routes.build_routes(workspace, f"/{access.token}/api")]
        app = Starlette(
            routes=[*api, *build_page_routes(access.token)], middleware=[Middleware(AccessMiddleware, access=access)]
        )
        super().__init__(workspace, listener, app)


@contextmanager
def open_server(workspace: Workspace, port: int = 0) -> Generator[Server]:
    """Yield a server whose socket already accepts connections. It responds once `run` is called."""
    with listen(workspace.id, port) as listener:
        yield Server(workspace, listener)


def serve(output_directory: Path, port: int, on_listening: Callable[[str], None], create: bool = False) -> None:
    """Serve a workspace until interrupted.

    Args:
        output_directory: The directory of an analysis.
        port: With 0, the workspace's default port, or any free one if that is in use.
        on_listening: Called with the URL once connections are accepted.
        create: Create an empty workspace if `output_directory` contains none.

    Example:
        serve(Path("out"), 0, print)
    """
    with Workspace(output_directory, create) as workspace, open_server(workspace, port) as server:
        on_listening(server.access.url)
        server.run([server.listener])
