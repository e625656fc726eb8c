"""Reading and rewriting jaxprs."""

from jaxsparse.graph.subgraph import subgraph
from jaxsparse.graph.tags import TagInfo, list_tags, tag
from jaxsparse.ir.trace import used_paths

__all__ = ["TagInfo", "list_tags", "subgraph", "tag", "used_paths"]
