"""The variables that a courier keeps from obstore, which would mix them with the user's options."""

from __future__ import annotations

import os
from collections.abc import Mapping


def taken(option_by_variable: Mapping[str, str]) -> dict[str, str]:
    """Those that are set, as options; of two for one option, the later. Call it before threads run."""
    options = {}
    for variable, option in option_by_variable.items():
        if value := os.environ.pop(variable, None):
            options[option] = value
    return options
