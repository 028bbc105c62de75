"""Short JSON Schemas, with which routes describe their replies."""

from typing import Any

Json = dict[str, Any]


def object_schema(**keys: str | Json) -> Json:
    """Returns the schema of an object with at least these keys. Each has a type or a schema."""
    properties = {
        name: {"type": kind} if isinstance(kind, str) else kind for name, kind in keys.items()
    }
    return {"type": "object", "properties": properties, "required": list(keys)}
