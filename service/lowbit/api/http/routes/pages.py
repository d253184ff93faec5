"""The pages for people: the status page and the API's documentation.

Both are static shells that need no key and load nothing from other hosts. Their links are relative, so they
also work behind a proxy that adds a prefix.
"""

import asyncio
from importlib import resources
from pathlib import Path
from urllib.parse import urlencode

from fastapi import Request, Response
from starlette.responses import FileResponse, HTMLResponse

from lowbit.api.access import Role
from lowbit.api.http.examples import encode_examples
from lowbit.api.http.routes.dependencies import ServiceOf, make_router
from lowbit.serving.errors import NotFoundError

router = make_router("pages", None)
caller_router = make_router("pages", Role.CALLER)

_OWN = Path(__file__).parent.parent / "static"
_SWAGGER_UI = Path(str(resources.files("fastapi_swagger.resources")))
_FILES = {path.name: path for path in (*_SWAGGER_UI.glob("swagger-ui*"), *_OWN.iterdir())}
# The system's own table of types is missing or wrong on some machines.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Swagger UI and the compile report both carry inline styles and pictures.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; base-uri 'none';"
        " form-action 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/", include_in_schema=False)
async def status_page() -> FileResponse:
    return await static_file("status.html")


@router.get("/docs", include_in_schema=False)
async def documentation() -> FileResponse:
    return await static_file("docs.html")


@caller_router.get("/docs/examples", include_in_schema=False)
async def examples(request: Request, service: ServiceOf) -> Response:
    """A request for each loaded model, which /docs offers to send, and the box in which it puts the key."""
    registry = service.registry
    defaults = [model for model in registry.models() if model.version == registry.defaults.get(model.name)]
    role = request.app.state.access.role_of(request.headers.get("authorization", "").encode("latin-1"))
    return Response(await asyncio.to_thread(encode_examples, defaults, role), media_type="application/json")


@router.get("/static/{name}", include_in_schema=False)
async def static_file(name: str) -> FileResponse:
    if name not in _FILES:
        raise NotFoundError(f"There is no static file {name!r}; the pages are at / and /docs.")
    path = _FILES[name]
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES.get(path.suffix))


def report_sign_in(request: Request, refusal: Response) -> Response:
    """Sends a browser that opened a report without a key on to the status page, which has or asks for one.

    Any other request gets ``refusal`` as it is.
    """
    wants_page = request.query_params.get("format") == "html" and request.scope["path"].endswith("/report")
    if not (wants_page and "text/html" in request.headers.get("accept", "")):
        return refusal
    root = "../" * (5 if "version" in request.path_params else 3)
    target = f"{root}#{urlencode(request.path_params)}"
    return HTMLResponse(
        f'<!doctype html><meta http-equiv="refresh" content="0; url={target}"><title>lowbit</title>',
        refusal.status_code,
        _HEADERS | {"WWW-Authenticate": refusal.headers["WWW-Authenticate"]},
    )
