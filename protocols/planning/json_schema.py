"""JSON Schemas, for editors to complete and check what users write."""

from typing import Any

from pydantic import BaseModel

from ..configuration import Configuration
from ..schema import Protocol


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | model.model_json_schema()


def protocol_schema() -> dict[str, Any]:
    """Every column is optional here, since the protocol and the workload give defaults."""
    schema, columns = schema_of(Protocol), Configuration.model_json_schema()["properties"]
    axes = {
        name: {"anyOf": [column, {"type": "array", "items": column, "minItems": 1}]}
        for name, column in columns.items()
    }
    schema["properties"]["configurations"]["anyOf"] = [
        {"type": "string"},
        {"type": "array", "items": {"type": "object", "properties": columns}},
        {"type": "object", "properties": axes},
        {"type": "null"},
    ]
    return schema
