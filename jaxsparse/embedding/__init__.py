"""Row-sparse Adagrad for embedding tables."""

__all__: list[str] = []
