"""Changing what a module does, in place, by giving it a subclass of its own class.

Unlike a wrapper or a replacement layer, this keeps its state-dict keys, hooks, attributes and every reference to it.
"""

from functools import cache
from typing import Any

from torch import fx, nn
from torch.nn.utils import parametrize


class Mixin:
    """Base of the behaviours that `mix_into` adds."""

    @staticmethod
    def name_for(base: type) -> str:
        return base.__name__

    @staticmethod
    def module_for(base: type) -> str:
        return base.__module__  # by which torch.fx knows torch's own layers, and does not trace into them

    def __reduce_ex__(self, protocol: object) -> Any:
        if isinstance(self, fx.GraphModule):  # which is stored as its code
            return self.__reduce__()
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
        "__module__": mixin.module_for(base),
        "__doc__": base.__doc__,
        "__annotations__": getattr(base, "__annotations__", {}),  # TorchScript reads them from the class itself
    }
    if getattr(base, "cls_to_become", None) is not None:  # a lazy layer changes its class on its first call
        namespace["cls_to_become"] = mixed(mixin, base.cls_to_become)
    return type(base)(mixin.name_for(base), (mixin, base), namespace)


def mix_into(module: nn.Module, mixin: type, base: type | None = None) -> None:
    if isinstance(module, mixin):
        return
    current = type(module)
    if isinstance(module, fx.GraphModule):  # each has a class of its own, into which torch compiles its forward
        current.__bases__ = (mixed(mixin, current.__bases__[0]),)
        return
    if parametrize.is_parametrized(module):  # torch's class must stay the outermost, where torch will remove it
        made = type(current.__name__, (mixed(mixin, base or current.__bases__[0]),), dict(vars(current)))
    else:
        made = mixed(mixin, base or current)
    object.__setattr__(module, "__class__", made)
