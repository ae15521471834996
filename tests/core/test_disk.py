import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from untuned.disk import DiskCache

pytestmark = pytest.mark.usefixtures("cold_home")


def fetch(cache, key, built):
    def build(folder):
        built.append(key)
        time.sleep(0.02)
        (folder / "data").write_bytes(b"x" * 1000)

    with cache.open(key, build) as folder:
        return (folder / "data").read_bytes()


def test_first_runs_at_once_build_once():
    built = []
    with ThreadPoolExecutor() as threads:
        found = set(threads.map(lambda _: fetch(DiskCache("kind", 10**6), "a", built), range(4)))
    assert (found, built) == ({b"x" * 1000}, ["a"])


@pytest.mark.parametrize("damaged", [b"", b"x" * 999 + b"y", None])
@pytest.mark.parametrize("name", ["data", "checksums"])
def test_damage_is_rebuilt(cold_home, name, damaged):
    cache, built = DiskCache("kind", 10**6), []
    fetch(cache, "a", built)
    file = cold_home / "cache/kind/a" / name
    file.unlink() if damaged is None else file.write_bytes(damaged)
    assert (fetch(cache, "a", built), built) == (b"x" * 1000, ["a", "a"])


def test_the_least_recently_used_goes_past_the_bound():
    cache = DiskCache("kind", 2500)
    for key in "abac":
        fetch(cache, key, [])
    assert [cache.has(key) for key in "abc"] == [True, False, True]


def test_a_failed_build_leaves_nothing(cold_home):
    def build(folder):
        (folder / "data").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"), DiskCache("kind", 10**6).open("a", build):
        pass
    assert not [path for path in (cold_home / "cache/kind").iterdir() if path.is_dir()]
