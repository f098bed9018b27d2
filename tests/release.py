"""Declare the code in worldreps/ to be the released code, so that its runs keep their plain names. `make release`."""

import json
import sys

from worldreps._plumbing.files import shipped, write_json
from worldreps._runs.edits import digests


def changed():
    """The parts of the code that no longer compute what the released code did. The margin is for other processors."""
    from rehearsals import PARTS, rehearse

    return [part for part, (_, released) in PARTS.items() if abs(rehearse(part) - released) > 1e-8]


if __name__ == "__main__":
    path = shipped("data/released.json")
    before = path.read_bytes()
    # First, or the rehearsals would run as edited code does.
    write_json(path, json.loads(before) | {"modules": digests()})
    try:
        if parts := [] if "--unchecked" in sys.argv else changed():
            sys.exit(f"These no longer compute the released numbers: {', '.join(parts)}. Nothing was released.")
    except BaseException:
        path.write_bytes(before)
        raise
