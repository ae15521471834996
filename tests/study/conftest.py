import json

import pytest


@pytest.fixture
def write_lines(tmp_path):
    """Writes records as JSON Lines, and gives the file's path."""

    def write(name, *records):
        path = tmp_path / name
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return write


@pytest.fixture
def pool(write_lines):
    return write_lines(
        "pool.jsonl",
        {"question": "What is the capital of France?", "answer": "The capital is Paris."},
        {"question": "What is the capital of Peru?", "answer": "The capital is Lima."},
        {"question": "What is the capital of Kenya?", "answer": "The capital is Nairobi."},
    )
