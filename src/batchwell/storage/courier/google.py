"""The options of a Google store, as users of gcsfs write them. obstore reads Google's variables itself."""

from __future__ import annotations

import os
from typing import Any

_OPTIONS_BY_TOKEN: dict[str, dict[str, Any]] = {
    "anon": {"skip_signature": True},
    "cloud": {},
    "google_default": {},
}


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """The same under obstore's names. Any other kind of `token` is left for obstore to refuse."""
    config = dict(given)
    config.pop("project", None)  # reading needs none
    if "endpoint" in config:
        config["base_url"] = config.pop("endpoint")
    token = str(config.get("token"))
    if token in _OPTIONS_BY_TOKEN:
        config |= _OPTIONS_BY_TOKEN[config.pop("token")]
    elif token.endswith(".json"):
        config["application_credentials"] = os.path.expanduser(config.pop("token"))
    return config
