"""Starting, watching and finishing the real commands."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

BIN, ROOT = Path(sys.executable).parent, Path(__file__).parent.parent

# A shell's background jobs ignore Ctrl-C, and the commands that we start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def start(*words, **options):
    return subprocess.Popen(words, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def finish(process):
    out, err = process.communicate(timeout=3600)
    return process.returncode, out, err


def call(*words, **options):
    """The output of a command that must succeed."""
    status, out, err = finish(start(*words, **options))
    assert status == 0, out + err
    return out


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_they_end(processes):
    deadline = time.monotonic() + 60
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(alive, processes))


def run_cells(path, parameters, packed=b""):
    """Run a notebook with no kernel, up to any cell at which a sweep would stop."""
    names = {}
    if packed:
        (file := NamedTemporaryFile()).write(packed)  # noqa: SIM115 (it goes when we return)
        file.flush()
        parameters = {**parameters, "job_file": file.name}
    for cell in json.loads(Path(path).read_bytes())["cells"]:
        if "report" in (tags := cell["metadata"].get("tags", ())):
            break
        if cell["cell_type"] == "code" and not (source := "".join(cell["source"])).startswith("%"):
            exec(source, names)
            names |= parameters if "parameters" in tags else {}
