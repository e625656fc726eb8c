"""Trees as flat dicts of named arrays."""

__all__: list[str] = []
