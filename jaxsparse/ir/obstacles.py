"""What keeps channels, or a layer, from being rewritten."""

from typing import Literal, NamedTuple

from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.signature import Index, IndexKind

ObstacleKind = Literal["interface", "mixing", "inner axis", "closed over", "selection", "other"]


class Obstacle(NamedTuple):
    """Something that stood in a rewrite's way.

    Attributes:
        place: A parameter's path, or an operation with its line of source.
        reason: What it does, and what follows from that, in words for people.
        kind: The same for programs. `"interface"`: `fn` takes or returns the channels.
            `"mixing"`: a normalization, a softmax or another reduction combines them.
            `"inner axis"`: they are the `head_dim` of an axis `(heads, head_dim)`.
            `"closed over"`: a weight is not in the params. `"selection"`: `where` or `exclude`
            leaves them out. `"other"`: anything else.

    Example:
        >>> fn = lambda p, x: x @ p["w"]
        >>> (group,) = js.channel_groups(fn, {"w": jnp.ones((2, 3))}, jnp.ones((5, 2)))
        >>> group.obstacles
        (Obstacle(place='fn', reason='returns these channels', kind='interface'),)
    """

    place: str
    reason: str
    kind: ObstacleKind = "other"

    def __str__(self) -> str:
        return f"{self.place} {self.reason}"


def obstacle_at(step: Step, index: Index) -> Obstacle:
    """Why a step cannot treat the positions along an index one by one."""
    if not step.signature.known:
        return Obstacle(step.op.place, "is an operation whose use of channels is not known")
    if index.kind is IndexKind.FIXED:
        return Obstacle(step.op.place, "depends on the position of each channel")
    return Obstacle(step.op.place, "mixes the channels", "mixing")
