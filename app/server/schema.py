"""What OpenAPI cannot learn from FastAPI, since bodies are read and written here without it."""

from typing import Any

import msgspec
from fastapi import FastAPI

from ...engine import Result
from .answer import NDJSON
from .kserve.inference import InferenceRequest
from .replies import Problem
from .uploads import FORM

_BINARY = {"type": "string", "format": "binary"}
(_RECORD, _INFERENCE, _PROBLEM), _SCHEMAS = msgspec.json.schema_components(
    [Result, InferenceRequest, Problem], schema_hook=lambda _: _BINARY, ref_template="#/components/schemas/{name}"
)
del _SCHEMAS["Result"]["properties"]["heat"]


def _content(schemas: dict[str, Any], **about: object) -> dict[str, Any]:
    return {"content": {kind: {"schema": schema} for kind, schema in schemas.items()}, **about}


_PARTS = {"file": _BINARY, "mask": _BINARY, "findings": {"type": "string"}}
_FILE = {"application/octet-stream": _BINARY, FORM: {"type": "object", "properties": _PARTS, "required": ["file"]}}
UPLOAD = {"requestBody": _content(_FILE, required=True)}
INFERENCE = {"requestBody": _content({"application/json": _INFERENCE}, required=True)}
PROBLEMS: dict[int | str, Any] = {"default": _content({"application/json": _PROBLEM}, description="One sentence")}
RECORDS: dict[int | str, Any] = {
    200: _content(
        {"application/json": {"anyOf": [_RECORD, {"type": "array", "items": _RECORD}]}, NDJSON: {}},
        description="The record, or a list of them. Streamed, each line holds a `token`, a `record` or an `error`.",
    )
}
REPORT: dict[int | str, Any] = {
    200: _content(
        {"application/json": {}, NDJSON: {}},
        description="The report's data. Streamed, each line holds `progress`, the `report`, its `files` or an `error`.",
    )
}


def complete(app: FastAPI, has_token: bool) -> None:
    """Adds our schemas and the token to the app's OpenAPI document, which FastAPI caches."""
    document = app.openapi()
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(_SCHEMAS)
    if has_token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
