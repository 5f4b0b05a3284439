"""Whether a value follows a JSON schema, as far as that is quick and safe to tell."""

from typing import Any

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "null": (type(None),),
}
# In place of a schema, for a format that is a pattern, a grammar or a list of choices.
NOT_JSON: dict[str, Any] = {"not JSON": True}
_CHECKED = {"type", "required", "properties", "additionalProperties", "items", "enum", "title", "description"}


def may_fit(value: Any, schema: dict[str, Any]) -> bool:
    """Only the top level: an upstream that enforces schemas needs no check, and one that does not fails here first."""
    kind, required = schema.get("type"), schema.get("required")
    if kind in ("object", "array", "string", "boolean") and type(value) not in _TYPES[kind]:
        return False
    return not (isinstance(value, dict) and isinstance(required, list)) or all(str(key) in value for key in required)


def surely_fits(value: Any, schema: Any) -> bool:
    """For output that no upstream has held to the schema. False also when the schema has a rule that we do not know."""
    if not isinstance(schema, dict):
        return schema is True
    kinds = schema.get("type", [*_TYPES])
    allowed = [kind for name, types in _TYPES.items() if name in _listed(kinds) for kind in types]
    options = _listed(schema.get("enum", [value]))
    if not (schema.keys() <= _CHECKED and type(value) in allowed and may_fit(value, schema)):
        return False
    if not any(type(option) is type(value) and option == value for option in options):
        return False
    if isinstance(value, dict):
        properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        return isinstance(properties, dict) and all(surely_fits(v, properties.get(k, others)) for k, v in value.items())
    return not isinstance(value, list) or all(surely_fits(each, schema.get("items", True)) for each in value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
