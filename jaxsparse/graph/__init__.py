"""Reading and rewriting jaxprs."""

from jaxsparse.graph.subgraphs import subgraph
from jaxsparse.graph.tags import TagInfo, list_tags, tag
from jaxsparse.ir.tracing import used_paths

__all__ = ["TagInfo", "list_tags", "subgraph", "tag", "used_paths"]
