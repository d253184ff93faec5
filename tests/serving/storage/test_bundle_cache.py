from lowbit.serving.storage.bundle_cache import BundleCache
from support import bundles


def test_the_cache_repairs_a_damaged_copy_and_prunes_only_what_nobody_holds(tmp_path):
    source = bundles.scale(tmp_path / "m.lowbit")
    ours, theirs = BundleCache(tmp_path / "data"), BundleCache(tmp_path / "data")
    copy = ours.acquire(source)
    theirs.prune()
    assert copy.bundle.path.read_bytes() == source.read_bytes()
    copy.lock.close()

    copy.bundle.path.write_bytes(source.read_bytes().replace(b"factor", b"FACTOR"))
    theirs.acquire(source).lock.close()
    assert copy.bundle.path.read_bytes() == source.read_bytes()
    ours.prune()
    assert not copy.bundle.path.exists()
