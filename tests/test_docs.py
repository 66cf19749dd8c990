"""The docs keep up with the layout of the code."""

import re

from support import ROOT


def test_the_docs_point_at_files_that_exist():
    missing = []
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            if not (page.parent / target).exists():
                missing.append(f"{page.name}: {target}")
    for name in re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text()):
        if not ((ROOT / name).exists() or (ROOT / "profiler" / name).exists()):
            missing.append(f"architecture.md: {name}")
    assert missing == []
