"""Names and helpers that tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("UNTUNED_TEST_DATA", ROOT.parent / "shared" / "data"))

needs_data = pytest.mark.skipif(
    not DATA.is_dir(), reason="the public test data is absent; set UNTUNED_TEST_DATA"
)


def run_cli(*arguments, stdin="", env=None, **options):
    """Run `untuned` in a new process, as a user would."""
    result = subprocess.run(
        [sys.executable, "-m", "untuned", *map(str, arguments)],
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result
