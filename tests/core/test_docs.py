"""The docs' examples, run as a reader would, but with the small model and short replies."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SMALL_MODEL

from untuned.records import content_id

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["asking", "tutorial", "methods", "pools"])
def test_examples_run(page, home, tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "UNTUNED_MODEL": SMALL_MODEL,
        "UNTUNED_MAX_TOKENS": "4",
        "UNTUNED_TAIL_TOKENS": "100",
    }
    warranty = "Is there a warranty on repairs?", "Every repair is guaranteed for 120 days."
    text = (ROOT / f"docs/{page}.md").read_text().replace("WARRANTY_ID", content_id(*warranty))
    text = text.replace('"HuggingFaceTB/SmolLM2-1.7B"', f'"{SMALL_MODEL}", max_tokens=4')
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    blocks = [(language, code) for language, code in blocks if "bench/" not in code]
    assert blocks
    for language, code in blocks:
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, code + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
