"""Access to the app on loopback: its address and token, and the middleware that checks every request."""

import hashlib
import hmac
import secrets
import socket
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bloodfilm.io.user_data import load_user_secret

LOOPBACK = "127.0.0.1"
DEFAULT_PORTS = range(20_000, 30_000)  # below the systems' ephemeral port ranges


def _compute_hmac(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(errors="replace"), hashlib.sha256).hexdigest()[:40]


@dataclass(frozen=True)
class Access:
    """Each server run has a new token, which a page that holds `key` can derive from `run_id`."""

    key: str
    run_id: str
    port: int

    @classmethod
    def create(cls, workspace_id: str, port: int) -> Access:
        return cls(_compute_hmac(load_user_secret(), workspace_id), secrets.token_hex(16), port)

    @property
    def token(self) -> str:
        return _compute_hmac(self.key.encode(), f"{self.run_id}:{self.port}")

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}/?token={self.token}"


def listen(workspace_id: str, port: int) -> socket.socket:
    """Listen on `port` or, if it is 0, on the workspace's default port, since browser storage is per port."""
    try:
        listener = socket.create_server((LOOPBACK, port or DEFAULT_PORTS[int(workspace_id, 16) % len(DEFAULT_PORTS)]))
    except OSError:
        if port:
            raise
        listener = socket.create_server((LOOPBACK, 0))
    # Accepted connections inherit this option; without it, each small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class SecurityMiddleware:
    """Rejects requests from other origins, and adds the security headers. It wraps every route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def _check_request(self, request: HTTPConnection) -> Response | None:
        if request.headers.get("origin") not in (None, f"{request.scope['scheme']}://{request.headers.get('host')}"):
            return PlainTextResponse("Foreign origin.", 403)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        if scope["type"] == "websocket":  # the page uses no WebSocket
            await send({"type": "websocket.close"})
            return
        rejection = self._check_request(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)


class AccessMiddleware(SecurityMiddleware):
    """Also checks the host and the token, which is in the query, or is the first path segment, which relative imports
    inherit. It is never a cookie, since browsers send cookies to every port of a host.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        super().__init__(app)
        self._run_id = access.run_id
        self._token = access.token.encode()
        self._hosts = {f"{LOOPBACK}:{access.port}", f"localhost:{access.port}"}

    def _check_request(self, request: HTTPConnection) -> Response | None:
        if request.headers.get("host") not in self._hosts or super()._check_request(request):
            return PlainTextResponse("Foreign host or origin.", 403)
        request_token = request.scope["path"].lstrip("/").partition("/")[0] or request.query_params.get("token", "")
        if not secrets.compare_digest(request_token.encode(errors="replace"), self._token):
            message = "Open the address that `bloodfilm app` printed, with its token."
            return PlainTextResponse(message, 403, {"bloodfilm-run": self._run_id})
        return None
