"""Fail unless worldreps/ is exactly what nbs/ exports, and nbdev_test has notebooks to run. Changes nothing."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def modules(root):
    package = root / "worldreps"
    return {str(path.relative_to(root)): path.read_bytes() for path in package.rglob("*.py")}


def differences(root):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copytree(root / "nbs", copy / "nbs")
        for name in ("settings.ini", "pyproject.toml"):
            shutil.copy(root / name, copy)
        subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=copy, check=True)
        ours, fresh = modules(root), modules(copy)
    return sorted(name for name in ours | fresh if ours.get(name) != fresh.get(name))


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent.parent)
    if not list(root.glob("nbs/api/*/*.ipynb")):
        sys.exit("There are no notebooks in nbs/api.")
    if stale := differences(root):
        sys.exit(f"These do not match nbs/: {', '.join(stale)}. Edit the notebooks, then run `make export`.")
    print("worldreps/ matches nbs/")
