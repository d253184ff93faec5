"""The pages for people: the status page and the API's documentation.

Both are static shells that need no key and load nothing from other hosts. Their links are relative, so they
also work behind a proxy that adds a prefix.
"""

from importlib import resources
from pathlib import Path

from starlette.responses import FileResponse

from lowbit.api.http.routes.dependencies import make_router
from lowbit.serving.errors import NotFoundError

router = make_router("pages", None)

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


@router.get("/static/{name}", include_in_schema=False)
async def static_file(name: str) -> FileResponse:
    if name not in _FILES:
        raise NotFoundError(f"There is no static file {name!r}; the pages are at / and /docs.")
    path = _FILES[name]
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES.get(path.suffix))
