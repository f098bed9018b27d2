"""Bring reports/ into the site before Quarto renders it. Quarto skips a README, so each becomes its folder's index."""

import json
import re
import shutil
from pathlib import Path

shutil.rmtree("reports", ignore_errors=True)
shutil.copytree("../reports", "reports", ignore=shutil.ignore_patterns("smoke*"))
for page in list(Path("reports").rglob("*.md")):
    before, title, text = re.split(r"^# (.*)$", page.read_text("utf-8"), maxsplit=1, flags=re.MULTILINE)
    page.unlink()
    page.with_name(page.name.replace("README", "index")).write_text(
        f"---\ntitle: {json.dumps(title)}\n---\n{text}", "utf-8"
    )
