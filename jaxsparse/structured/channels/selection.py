"""Which groups of channels the user asked to prune, and which to leave alone."""

from collections.abc import Iterable, Sequence

from jaxsparse.core.paths import PyTree
from jaxsparse.core.selectors import Selector, match, selected_paths
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.masks.registry import Registry, registry_or_default


class Selection:
    """The options that choose among the groups.

    Args:
        params: The model's variables.
        where: As for `channel_masks`.
        exclude: Likewise.
        registry: Likewise.
        named: Further selectors, which ask for embeddings or LoRAs if they match nothing else.
    """

    def __init__(
        self,
        params: PyTree,
        where: "Selector | None",
        exclude: "Selector | None",
        registry: Registry | None,
        named: Sequence[Selector] = (),
    ) -> None:
        infos = registry_or_default(registry).describe_tree(params)
        self._requested = None if where is None else set(selected_paths(params, where))
        self._excluded = {path for path, info in infos.items() if info.excluded}
        if exclude is not None and exclude not in ([], ()):
            self._excluded.update(selected_paths(params, exclude, "exclude"))

        self._named: list[set[str]] = []
        selectors = named if where is None else [*named, where]
        for selector in selectors:
            for part in match(selector).alternatives():
                self._named.append(set(selected_paths(params, part)))
        tables = {path for path, info in infos.items() if info.role == "embedding"}
        self._spared_tables = self._unnamed(tables) - (self._requested or set())

    def obstacles(
        self,
        *,
        producers: Sequence[str],
        masked: Iterable[str],
        touched: Iterable[str],
        loras: set[str],
    ) -> list[Obstacle]:
        """Why the user wants a group whole.

        Args:
            producers: The weights that create its channels.
            masked: The weights that would get a mask.
            touched: The leaves that would change their shape.
            loras: If the group is the rank of a LoRA, the factors of all LoRAs.
        """
        found = []
        for path in dict.fromkeys(touched):
            if path in self._excluded:
                found.append((path, "is excluded"))
        for path in producers:
            if self._requested is not None and path not in self._requested:
                found.append((path, "does not match `where`"))
        for path in dict.fromkeys([*producers, *masked]):
            if path in self._spared_tables:
                found.append((path, "is an embedding that `where` does not name"))
        if not self._unnamed(loras).isdisjoint(producers):
            found.append((producers[0], "makes the rank of a LoRA that `where` does not name"))
        return [Obstacle(path, reason, "selection") for path, reason in found]

    def _unnamed(self, paths: set[str]) -> set[str]:
        """Those of some leaves that no selector picks out from all other kinds of leaf."""
        unnamed = set(paths)
        for selected in self._named:
            if selected <= paths:
                unnamed -= selected
        return unnamed
