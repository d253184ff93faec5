from lowbit.serving.storage.bundle_cache import BundleCache
from support import bundles


def test_the_cache_repairs_a_damaged_copy_and_prunes_only_what_nobody_holds(tmp_path):
    source = bundles.scale(tmp_path / "m.lowbit")
    ours, theirs = BundleCache(tmp_path / "data"), BundleCache(tmp_path / "data")
    copy, lock = ours.acquire(source)
    theirs.prune()
    assert copy.path.read_bytes() == source.read_bytes()
    lock.close()

    copy.path.write_bytes(source.read_bytes().replace(b"factor", b"FACTOR"))
    theirs.acquire(source)[1].close()
    assert copy.path.read_bytes() == source.read_bytes()
    ours.prune()
    assert not copy.path.exists()
