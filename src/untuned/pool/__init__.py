"""Pools of demos: how they are read, stored and searched."""

from untuned.pool.library import Library
from untuned.pool.pool import Pool
from untuned.pool.store import Added

__all__ = ["Added", "Library", "Pool"]
