"""Reading and rewriting jaxprs."""

from jaxsparse.graph.layouts import trace_registry
from jaxsparse.graph.subgraphs import subgraph
from jaxsparse.graph.tags import TagInfo, list_tags, tag
from jaxsparse.graph.tracing import used_paths

__all__ = ["TagInfo", "list_tags", "subgraph", "tag", "trace_registry", "used_paths"]
