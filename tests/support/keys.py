"""The keys of a JSON value, with their places and types."""


def typed_paths(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from typed_paths(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        yield from typed_paths(value[0], f"{path}[]")
    else:
        yield path, type(value).__name__
