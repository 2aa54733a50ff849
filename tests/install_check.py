"""`make install-check`: a wheel and a git URL install outside the checkout, and each extra works alone."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = Path(sysconfig.get_path("purelib"))

# Each script makes `dataset` with what its extra brings, and nothing else is installed.
USES = {
    "": "numpy.save('a.npy', numpy.ones((4, 3))); dataset = batchwell.arrays.Rows('a.npy')",
    "hdf5": """
import h5py
with h5py.File('a.h5', 'w') as file: file.create_dataset('x', data=numpy.ones((4, 3)), compression='gzip')
dataset = batchwell.hdf5.Rows('a.h5', 'x')""",
    "events": """
import h5py
with h5py.File('b.h5', 'w') as file:
    for name in 'xypt': file[f'events/{name}'] = numpy.arange(8, dtype='u2')
dataset = batchwell.events.Windows('b.h5', 2, transform=batchwell.events.VoxelGrid(2, 8, 8))""",
    "images": """
import os, PIL.Image
os.makedirs('tree/a')
for name in '0.jpg', '1.jpg', '2.png', '3.png': PIL.Image.new('RGB', (32, 32)).save(f'tree/a/{name}')
dataset = batchwell.images.Folder('tree', transform=batchwell.augment.RandomResizedCrop(8))""",
    "lmdb": """
import lmdb
with lmdb.open('db') as database, database.begin(write=True) as writing:
    for number in range(4): writing.put(b'%d' % number, b'value')
dataset = batchwell.lmdb.Records('db')""",
    "parquet": """
import pyarrow.parquet
pyarrow.parquet.write_table(pyarrow.table({'x': [1, 2, 3, 4]}), 'a.parquet')
dataset = batchwell.parquet.Rows('a.parquet', 'x')""",
    "remote": """
import http.server, threading
server = http.server.HTTPServer(('127.0.0.1', 0), http.server.SimpleHTTPRequestHandler)
server.RequestHandlerClass.log_message = lambda *message: None
threading.Thread(target=server.serve_forever, daemon=True).start()
dataset = [batchwell.storage.read(f'http://127.0.0.1:{server.server_port}/pyvenv.cfg')] * 4""",
}


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def install(requirement, folder):
    """Into a new environment, without its libraries. Gives the folder of its packages."""
    venv.create(folder, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python")
    run(*pip, "install", "--quiet", "--no-deps", "--no-compile", requirement, folder=folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    assert (packages / "batchwell" / "py.typed").exists()
    return packages


def lend_libraries(packages, extra):
    """Just those that pip would install for this extra, as links. That saves installing torch again."""
    lent = Path(tempfile.mkdtemp(dir=packages.parent))
    for distribution in needed_by(packages, extra):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (lent / name).exists():
                (lent / name).symlink_to(LIBRARIES / name)
    (packages / "lent.pth").write_text(str(lent))


def needed_by(packages, extra):
    (ours,) = importlib.metadata.distributions(path=[str(packages)])
    found, pending = {}, [("batchwell", extra)]
    for name, chosen in pending:  # which grows as we go
        found[name] = ours if name == "batchwell" else importlib.metadata.distribution(name)
        for requirement in map(Requirement, found[name].requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": chosen}):
                wanted = {(canonicalize_name(requirement.name), each) for each in requirement.extras or [""]}
                pending += wanted - set(pending)
    return [distribution for distribution in found.values() if distribution is not ours]


def check_extras(wheel, folder):
    packages = install(wheel, folder)
    for extra, script in USES.items():
        lend_libraries(packages, extra)
        reading = "assert len(list(batchwell.DataLoader(dataset, 2))) == 2"
        run(folder / "bin" / "python", "-c", f"import batchwell, numpy\n{script}\n{reading}", folder=folder)
        print(f"The wheel works with the extra [{extra}] alone")


def check_demo(requirement, folder):
    lend_libraries(install(requirement, folder), "demo")
    printed = run(folder / "bin" / "batchwell", "demo", "--no-photos", "--seconds=0.1", folder=folder)
    assert "Weights identical to the calm run: yes" in printed, printed
    print(f"{requirement} installs, and the demo runs")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, folder=folder)
        check_extras(*folder.glob("*.whl"), folder / "from-wheel")
        check_demo(f"git+{ROOT.as_uri()}", folder / "from-git")


if __name__ == "__main__":
    main()
