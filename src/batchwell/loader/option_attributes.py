"""A loader's options as its attributes: frameworks read them to copy it, and users assign to them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from batchwell.loader.options import DEFAULTS, FIXED, NAMES, Options


class OptionAttributes:
    """Keeps `loader.on_error` and the like equal to the one `Options` that the loader goes by.

    A subclass that was written for torch may use such a name for its own ends. A name is the subclass's if
    its class has it, or its `__init__` assigns it.
    """

    dataset: Any
    _options: Options
    _option_names: frozenset[str] = frozenset()
    _running_inits = 0

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        owner = next(each for each in cls.__mro__ if "__init__" in vars(each))
        if owner is cls or not issubclass(owner, OptionAttributes):  # otherwise it is counted already
            cls.__init__ = _counted(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._option_names:
            self._assign_option(name, value)
        super().__setattr__(name, value)

    def _adopt_options(self, options: Options) -> None:
        free = {name for name in NAMES if name not in vars(self) and not hasattr(type(self), name)}
        names = self._option_names | free
        vars(self).update({name: getattr(options, name) for name in names})
        vars(self).update(_options=options, _option_names=names)

    def _assign_option(self, name: str, value: Any) -> None:
        if self._running_inits:
            is_passed_on = value is getattr(self._options, name) and value is not getattr(DEFAULTS, name)
            if not is_passed_on:
                vars(self)["_option_names"] = self._option_names - {name}
        elif name in FIXED:
            raise ValueError(f"{name} attribute should not be set after DataLoader is initialized")
        else:
            vars(self)["_options"] = self._options.changed(self.dataset, **{name: value})


def _counted(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def counted_init(self: OptionAttributes, *arguments: Any, **keywords: Any) -> None:
        vars(self)["_running_inits"] = self._running_inits + 1
        try:
            init(self, *arguments, **keywords)
        finally:
            vars(self)["_running_inits"] = self._running_inits - 1

    return counted_init
