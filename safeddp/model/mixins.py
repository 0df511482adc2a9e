"""Changing what a module does, in place, by giving it a subclass of its own class.

Unlike a wrapper or a replacement layer, this keeps its state-dict keys, hooks, attributes and every reference to it.
"""

from functools import cache
from typing import Any

from torch import nn


class Mixin:
    """Base of the behaviours that `mix_into` adds."""

    @staticmethod
    def name_for(base: type) -> str:
        return base.__name__

    def __reduce_ex__(self, protocol: object) -> Any:
        # Pickle finds classes by name, and a made class has none, so store the recipe.
        made = next(cls for cls in type(self).__mro__ if "_recipe" in vars(cls))
        return rebuild, _recipe(made), self.__getstate__()


def _recipe(cls: type) -> tuple[type, ...]:
    if "_recipe" not in vars(cls):
        return (cls,)
    mixin, base = vars(cls)["_recipe"]
    return (*_recipe(base), mixin)


def rebuild(base: type, *mixins: type) -> Any:
    """Make the empty object that pickle fills. Stored models name this function and the mixins, so they stay put."""
    for mixin in mixins:
        base = mixed(mixin, base)
    return object.__new__(base)


@cache
def mixed(mixin: Any, base: Any) -> type:
    namespace = {
        "_recipe": (mixin, base),
        "__module__": __name__,
        "__doc__": base.__doc__,
        "__annotations__": getattr(base, "__annotations__", {}),  # TorchScript reads them from the class itself
    }
    if getattr(base, "cls_to_become", None) is not None:  # a lazy layer changes its class on its first call
        namespace["cls_to_become"] = mixed(mixin, base.cls_to_become)
    return type(base)(mixin.name_for(base), (mixin, base), namespace)


def mix_into(module: nn.Module, mixin: type, base: type | None = None) -> None:
    if not isinstance(module, mixin):
        object.__setattr__(module, "__class__", mixed(mixin, base or type(module)))
