"""Bring reports/ into the site before Quarto renders it. Quarto skips a README, so each becomes its folder's index."""

import shutil
from pathlib import Path

shutil.rmtree("reports", ignore_errors=True)
shutil.copytree("../reports", "reports", ignore=shutil.ignore_patterns("smoke*"))
for page in list(Path("reports").rglob("README.md")):
    page.rename(page.with_name("index.md"))
