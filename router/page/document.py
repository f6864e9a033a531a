"""Joins the page's files, under a policy that lets nothing run or load but them."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

_SCRIPTS = ("common.js", "status.js", "chat.js")


def page_response(status: int, headers: Mapping[str, str]) -> Response:
    html, own_headers = _document()
    return HTMLResponse(html, status, {**own_headers, **headers})


@cache
def _document() -> tuple[str, dict[str, str]]:
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("page.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"  # so that even our own script cannot turn text into markup
    )
    return html, {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "referrer-policy": "same-origin",
        "cache-control": "no-store",
    }


def _read(name: str) -> str:
    return files("router.page").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
