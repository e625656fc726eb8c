"""The options of `prune`: their checks, and what a resumed run and the record must know of them."""

import collections
import dataclasses
from collections.abc import Container
from typing import Any

from jaxsparse.core.checks import check_fraction, check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.core.selectors import selected_paths
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.rules import Rule, Spec
from jaxsparse.models.block_choice import BATCHES_TO_CHOOSE
from jaxsparse.models.calibration import TextNeeds
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.width import as_list
from jaxsparse.oneshot import ADMM, Solver

_LANGUAGE_DAMPING = 0.2
"""Twice the usual, since a language model will read text unlike any that it was calibrated on."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keywords of `prune` that decide its result. Those that do not go together are refused."""

    pattern: Spec | None
    flops: float | None
    layers: int | None
    where: Any
    exclude: Any
    solver: Solver | None
    uniform: bool
    multiple_of: int | None
    distill: int | None
    offload: bool
    donate: bool

    def __post_init__(self) -> None:
        if self.pattern is None and self.flops is None and self.layers is None:
            raise InputError("Give one of pattern=, such as js.NM(2, 4), flops= and layers=.")
        if self.pattern is not None and self.flops is not None:
            raise InputError(
                "Give one of pattern=, such as js.NM(2, 4), and flops=, such as 0.5. To have both, "
                "prune twice, with flops= first."
            )
        if self.flops is None and (self.uniform or self.multiple_of is not None):
            raise InputError("uniform= and multiple_of= go with flops=, which changes the widths.")
        if self.pattern is None and self.solver is not None:
            raise InputError("solver= goes with pattern=, which sets single weights to zero.")
        needs_device = any(each is not None for each in (self.flops, self.layers, self.distill))
        if self.offload and needs_device:
            raise InputError(
                "flops=, layers= and distill= need the model on the device. Leave out offload=."
            )
        if self.donate and not self.offload:
            raise InputError(
                "donate=True overwrites weights on the host, so it needs offload=True."
            )
        if self.flops is not None:
            check_fraction("flops", self.flops)
        for name in ("multiple_of", "distill"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        self._check_selection()

    def _check_selection(self) -> None:
        selects = self.where is not None or bool(as_list(self.exclude))
        if self.layers is not None and (selects or self._holds_rules()):
            raise InputError(
                "Removing blocks renumbers the others, so weights cannot be selected by name in "
                "the same run. Prune twice, with the blocks first."
            )
        if selects and self._holds_rules():
            raise InputError("pattern= holds rules, so give where= and exclude= to those.")

    def _holds_rules(self) -> bool:
        return isinstance(self.pattern, Rule | list | tuple)

    def spec(self, model: Any) -> Any:
        """The pattern as rules for this model."""
        pattern: Any = self.pattern
        if self._holds_rules():
            return pattern
        excluded = as_list(self.exclude)
        if self.where is None:
            excluded += model.head
        return Rule(pattern, self.where, excluded)

    def text_needs(self) -> TextNeeds:
        """For a language model. Choosing blocks fits nothing, and reads only a few windows."""
        if self.pattern is None and self.flops is None and self.distill is None:
            return TextNeeds(windows=BATCHES_TO_CHOOSE)
        return TextNeeds(repeats=self.flops is not None)

    def one_shot_options(self, model: Any) -> dict[str, Any]:
        """The solver for the pattern, and the loss. A solver that was given runs as it is."""
        if self.solver is not None:
            return {"solver": self.solver}
        if not isinstance(model, LanguageModel):
            return {"solver": ADMM()}
        loss = None if self.offload else "kl"  # Gradients need the whole model on the device.
        return {"solver": ADMM(damping=_LANGUAGE_DAMPING), "loss": loss}

    def identity(self, model: Any, params: PyTree) -> list[Any]:
        """What is equal for equal recipes, in any process. Selectors count by what they select."""
        identity: list[Any] = [self._numbers(), self.offload]
        if self.pattern is None:
            for selectors in (as_list(self.where), as_list(self.exclude)):
                identity.append(list(selected_paths(params, selectors)) if selectors else None)
            return identity
        identity.append(_state(self.one_shot_options(model)["solver"]))
        for targets in make_plan(params, self.spec(model), warn=False).by_rule():
            rule = targets[0].rule
            paths = [target.path for target in targets]
            identity.append((_state(rule.pattern), rule.spread, rule.layout, paths))
        return identity

    def described(self, model: Any, params: PyTree, masked: Container[str]) -> dict[str, Any]:
        """The options that were given, for JSON. A pattern comes with its number of masks."""
        described = {name: value for name, value in self._numbers().items() if value}
        if self.pattern is not None:
            targets = make_plan(params, self.spec(model), warn=False).targets.values()
            names = [_name(target.pattern) for target in targets if target.path in masked]
            described["patterns"] = dict(collections.Counter(names))
            options = self.one_shot_options(model)
            described["solver"] = _name(options["solver"])
            if options.get("loss"):
                described["loss"] = options["loss"]
        return described

    def _numbers(self) -> dict[str, Any]:
        """In Python's own types, with 0 for what was not given."""
        return {
            "layers": int(self.layers or 0),
            "flops": float(self.flops or 0),
            "uniform": bool(self.uniform),
            "multiple_of": int(self.multiple_of or 0),
            "distill": int(self.distill or 0),
        }


def _name(option: Any) -> str:
    """The `repr` of a user's own class may hold an address, which differs in every run."""
    return repr(option) if dataclasses.is_dataclass(option) else type(option).__name__


def _state(option: Any) -> tuple[str, Any]:
    return _name(option), getattr(option, "__dict__", None)
