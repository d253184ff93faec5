import errno
import fcntl

import pytest

from lowbit.serving.storage.bundle_cache import BundleCache
from support import bundles


@pytest.fixture(autouse=True)
def locks_as_on_nfs(monkeypatch):
    """There, an exclusive lock needs a file that is open for writing."""
    flock = fcntl.flock

    def strict(file, operation):
        if operation & fcntl.LOCK_EX and not file.writable():
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", strict)


def test_the_cache_repairs_a_damaged_copy_and_prunes_only_what_nobody_holds(tmp_path):
    source = bundles.scale(tmp_path / "m.lowbit")
    ours, theirs = BundleCache(tmp_path / "data"), BundleCache(tmp_path / "data")
    copy, lock = ours.acquire(source)
    assert theirs.unused() == set()
    theirs.prune([copy.digest])
    assert copy.path.read_bytes() == source.read_bytes()
    lock.close()

    copy.path.write_bytes(source.read_bytes().replace(b"factor", b"FACTOR"))
    theirs.acquire(source)[1].close()
    assert copy.path.read_bytes() == source.read_bytes()
    ours.prune(ours.unused())
    assert not copy.path.exists()
