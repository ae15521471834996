"""Reads demos, questions or raw records from the files that people have.

A source is a path, "-" for stdin, or "hf://datasets/OWNER/NAME[/FILE]". Its container (JSON, a
table, Parquet) is told from its content, and the shape of each record from its columns.
"""

from untuned.pool.readers.containers import read_records
from untuned.pool.readers.pairs import Question, read_demos, read_questions
from untuned.pool.readers.record import Record

__all__ = ["Question", "Record", "read_demos", "read_questions", "read_records"]
