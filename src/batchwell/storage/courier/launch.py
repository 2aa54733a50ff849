"""The script that a courier runs. Its arguments are a socket, its `Settings`, and the search path."""

import json
import os
import signal
import sys
import types


def main() -> None:
    """Serve until the other end of the socket closes."""
    # A job that was told to stop may read on until it has saved its state.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _, descriptor, settings, *sys.path = sys.argv
    _enter_packages()

    from batchwell.storage.courier import aws, azure, google
    from batchwell.storage.courier.messages import Settings
    from batchwell.storage.courier.service import Service

    for cloud in (aws, azure, google):
        cloud.take_variables()
    Service(int(descriptor), Settings(*json.loads(settings))).run()
    os._exit(0)  # without waiting for requests that nobody wants


def _enter_packages() -> None:
    """Make the packages above this one importable without running them, which would load torch."""
    folder = os.path.dirname(__file__)
    for name in ("batchwell.storage", "batchwell"):
        folder = os.path.dirname(folder)
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = [folder]


if __name__ == "__main__":
    main()
