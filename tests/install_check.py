"""`make install-check`: a built wheel and a git URL each install outside the checkout and run the demo."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def install_and_run(requirement, folder):
    """The new environment borrows this one's libraries, which saves installing torch twice more."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--no-deps",
        requirement,
        folder=folder,
    )
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "batchwell" / "py.typed").exists()
    printed = run(folder / "bin" / "batchwell", "demo", folder=folder)
    assert "Weights identical to the calm run: yes" in printed, printed
    print(f"{requirement}: installs, and the demo runs")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, folder=folder)
        install_and_run(*folder.glob("*.whl"), folder / "from-wheel")
        install_and_run(f"git+{ROOT.as_uri()}", folder / "from-git")


if __name__ == "__main__":
    main()
