"""Plain functions as routes. A function's name is its URL path, and its annotations validate the request."""

import inspect
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, cast, get_type_hints

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from bloodfilm.app.authentication import authorize_request
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import CURRENT_SESSION, Permission
from bloodfilm.domain.errors import BloodfilmError

MAX_JSON_BYTES = 32 << 20
MAX_PUBLIC_JSON_BYTES = 8 << 10
_REQUEST_PARAMETER = "request"  # receives the HTTP request
_BODY_PARAMETER = "body"  # receives an upload, as bytes or as the path of a temporary file
_DOCUMENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'self'"
_ENCODER = msgspec.json.Encoder(enc_hook=lambda number: number.item())  # NumPy's scalars


def create_jpeg_response(content: bytes) -> Response:
    return Response(content, media_type="image/jpeg")


def create_document_response(html: str) -> Response:
    """Return `html` with a policy that lets the app frame it, and forbids scripts and external resources."""
    return HTMLResponse(html, headers={"content-security-policy": _DOCUMENT_POLICY})


def require[Function: Callable[..., Any]](permission: Permission) -> Callable[[Function], Function]:
    """Set the permission that `bloodfilm serve` checks for a route. It goes below the route's own decorator."""

    def set_permission(function: Function) -> Function:
        vars(function)["permission"] = permission
        return function

    return set_permission


def _get_name(function: Callable[..., Any]) -> str:
    return cast(FunctionType, function).__name__


def _get_permission(function: Callable[..., Any]) -> Permission:
    return getattr(function, "permission", Permission.REVIEW)


def _create_arguments_type(function: Callable[..., Any]) -> type[msgspec.Struct]:
    hints = get_type_hints(function)
    _, *parameters = inspect.signature(function).parameters.values()
    fields = [
        (
            parameter.name,
            hints[parameter.name],
            msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in parameters
        if parameter.name not in (_BODY_PARAMETER, _REQUEST_PARAMETER)
    ]
    return msgspec.defstruct(_get_name(function), fields, kw_only=True)


def _is_retryable_error(error: Exception) -> bool:
    """Whether the same request may succeed later, as after a full disk or a locked store."""
    cause = error.__cause__ or error
    if isinstance(cause, sqlite3.OperationalError):
        return not cause.sqlite_errorname.startswith("SQLITE_READONLY")
    return isinstance(cause, OSError)


@dataclass(frozen=True)
class _Endpoint:
    function: Callable[..., Any]
    method: str
    max_bytes: int

    def _read_content_length(self, request: Request) -> int:
        length = request.headers.get("content-length", "")
        if not length.isdecimal() or len(length) > 18 or int(length) > self.max_bytes:
            raise HTTPException(413, f"the limit is {self.max_bytes / 2**20:,.4g} MB, and the size must be stated")
        return int(length)

    def build_route(self, workspace: Workspace, prefix: str) -> Route:
        arguments_type = _create_arguments_type(self.function)
        hints = get_type_hints(self.function)
        body_type = hints.get(_BODY_PARAMETER)
        permission = _get_permission(self.function)

        async def parse_arguments(request: Request, cleanup: ExitStack) -> dict[str, Any]:
            size = 0 if self.method == "GET" else self._read_content_length(request)
            if self.method == "POST":
                return msgspec.structs.asdict(msgspec.json.decode(await request.body(), type=arguments_type))
            arguments = msgspec.structs.asdict(
                msgspec.convert(dict(request.query_params), arguments_type, strict=False)
            )
            if body_type is bytes:
                arguments[_BODY_PARAMETER] = await request.body()
            elif body_type is Path:
                arguments[_BODY_PARAMETER] = cleanup.enter_context(workspace.uploads.create_temporary_path(size))
                with arguments[_BODY_PARAMETER].open("wb") as file:
                    async for chunk in request.stream():
                        file.write(chunk)
            return arguments

        def call_function(arguments: dict[str, Any]) -> Response:
            result = self.function(workspace, **arguments)
            if self.method == "POST":
                workspace.publisher.schedule()
            if isinstance(result, Response):
                return result
            return Response(_ENCODER.encode({} if result is None else result), media_type="application/json")

        async def handle_request(request: Request) -> Response:
            try:
                session = None
                if workspace.sessions:  # before the body is read
                    session = await run_in_threadpool(authorize_request, workspace.sessions, request, permission)
                with ExitStack() as cleanup, CURRENT_SESSION.set(session):
                    arguments = await parse_arguments(request, cleanup)
                    if _REQUEST_PARAMETER in hints:
                        arguments[_REQUEST_PARAMETER] = request
                    return await run_in_threadpool(call_function, arguments)
            except HTTPException as error:
                return JSONResponse({"error": error.detail}, error.status_code)
            except (BloodfilmError, OSError) as error:
                content = {"error": str(error), "field": getattr(error, "field", None)}
                return JSONResponse(content, 503 if _is_retryable_error(error) else 409)
            except (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError, ClientDisconnect) as error:
                return JSONResponse({"error": f"malformed request: {error}"}, 400)

        return Route(f"{prefix}/{_get_name(self.function)}", handle_request, methods=[self.method])


class Routes:
    """Decorators for functions that take the workspace and the request's arguments, and return JSON or a response."""

    def __init__(self) -> None:
        self._endpoints: list[_Endpoint] = []

    def _add_endpoint[Function: Callable[..., Any]](self, function: Function, method: str, max_bytes: int) -> Function:
        self._endpoints.append(_Endpoint(function, method, max_bytes))
        return function

    def get[Function: Callable[..., Any]](self, function: Function) -> Function:
        return self._add_endpoint(function, "GET", 0)

    def post[Function: Callable[..., Any]](self, function: Function) -> Function:
        is_public = _get_permission(function) is Permission.PUBLIC
        return self._add_endpoint(function, "POST", MAX_PUBLIC_JSON_BYTES if is_public else MAX_JSON_BYTES)

    def put[Function: Callable[..., Any]](self, max_bytes: int) -> Callable[[Function], Function]:
        """Register an upload route. The file, of at most `max_bytes`, is passed as the argument `body`."""
        return lambda function: self._add_endpoint(function, "PUT", max_bytes)

    def build_routes(self, workspace: Workspace, prefix: str) -> list[Route]:
        return [endpoint.build_route(workspace, prefix) for endpoint in self._endpoints]
