"""Reading and rewriting jaxprs."""

__all__: list[str] = []
