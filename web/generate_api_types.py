"""Generates src/api/generated.ts from the gateway's structs. Run `npm run generate` in this directory."""

import json
import re
import subprocess
from enum import IntEnum
from pathlib import Path
from typing import Any

import msgspec
from starlette.responses import Response

from tfdbg_broker.gateway.control_api import ViewerState
from tfdbg_broker.gateway.views.endpoint import get_handler_types
from tfdbg_broker.gateway.views.routes import VIEW_HANDLERS
from tfdbg_broker.gateway.views.schemas import Drawing, HealthFlag, NodeFlag, PolicyFlag
from tfdbg_broker.proto.control import Command, Committed

Schema = dict[str, Any]

WEB_DIRECTORY = Path(__file__).parent
OUTPUT_PATH = WEB_DIRECTORY / "src" / "api" / "generated.ts"

_HEADER = "// Generated from the gateway's structs by `npm run generate`. Do not edit.\n"
_UNIONS = {"Command": Command, "Drawing": Drawing, "LiveMessage": ViewerState | Committed}
# Descriptions are dropped so that editing a docstring does not change the output.
_DROPPED_KEYWORDS = {"description", "title", "default", "discriminator", "propertyNames"}


def _simplify_schema(schema: Schema) -> Schema:
    """Rewrite `schema` in the subset of JSON Schema that json-schema-to-typescript converts exactly."""
    result = {key: value for key, value in schema.items() if key not in _DROPPED_KEYWORDS}
    if "prefixItems" in result:
        result["items"] = result.pop("prefixItems")
    if "properties" in result:
        result["properties"] = {name: _simplify_schema(item) for name, item in result["properties"].items()}
    for key in ("items", "anyOf", "additionalProperties"):
        if isinstance(result.get(key), list):
            result[key] = [_simplify_schema(item) for item in result[key]]
        elif isinstance(result.get(key), dict):
            result[key] = _simplify_schema(result[key])
    return result


def _build_object_schema(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _build_api_schema() -> Schema:
    """Build one JSON schema whose root maps each view route to its request and response."""
    route_types = {name: get_handler_types(handler) for name, handler in VIEW_HANDLERS.items()}
    _, definitions = msgspec.json.schema_components([Command, *(pair[0] for pair in route_types.values())])
    input_names = set(definitions)

    def add_type(python_type: Any) -> Schema:
        if python_type is Response:
            return {"tsType": "Blob"}
        (schema,), components = msgspec.json.schema_components([python_type])
        for name, component in components.items():
            if definitions.setdefault(name, component) != component:
                raise ValueError(f"two different API types are named {name}")
        return _simplify_schema(schema)

    routes = {
        name: _build_object_schema({"request": add_type(request), "response": add_type(response)})
        for name, (request, response) in route_types.items()
    }
    unions = {name: add_type(union) for name, union in _UNIONS.items()}
    definitions = {name: _simplify_schema(definition) for name, definition in definitions.items()}
    for name, definition in definitions.items():
        # A response contains every field, including those with a default, unless its struct omits defaults.
        if "properties" in definition and name not in input_names | {"ScopeStatistics"}:
            definition["required"] = list(definition["properties"])
    # The page also reads a health from a slice of a Float64Array.
    definitions["Health"] = {"tsType": "ArrayLike<number>"}
    return {"title": "ViewRoutes", "$defs": definitions | unions, **_build_object_schema(routes)}


def _format_flags(flags: type[IntEnum]) -> str:
    """Format the enum `flags` as a TypeScript constant with camel-case keys."""
    members = (
        f"{re.sub('_(.)', lambda match: match[1].upper(), flag.name.lower())}: {flag.value}" for flag in flags
    )
    return f"export const {flags.__name__} = {{ {', '.join(members)} }} as const;\n"


def _run_node_tool(name: str, *arguments: str, stdin: str) -> str:
    command = [str(WEB_DIRECTORY / "node_modules" / ".bin" / name), *arguments]
    return subprocess.run(
        command, input=stdin, stdout=subprocess.PIPE, text=True, check=True, cwd=WEB_DIRECTORY
    ).stdout


def generate_source() -> str:
    """Return the formatted TypeScript source of `OUTPUT_PATH`."""
    options = ("--no-additionalProperties", "--unreachableDefinitions", "--bannerComment=")
    types = _run_node_tool("json2ts", *options, stdin=json.dumps(_build_api_schema()))
    types = re.sub(r"/\*\*.*?\*/", "", types, flags=re.DOTALL)  # the tool's notes on unreachable definitions
    source = "\n".join([_HEADER, *map(_format_flags, (NodeFlag, PolicyFlag, HealthFlag)), types])
    return _run_node_tool("biome", "format", f"--stdin-file-path={OUTPUT_PATH}", stdin=source)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_source())
