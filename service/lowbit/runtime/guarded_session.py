"""A session on a user's own bundle file, which they may write into while its weights are mapped."""

import contextlib
import os
from collections.abc import Mapping, Sequence

import numpy as np

from lowbit.bundle.reader import Bundle, open_bundle
from lowbit.errors import BundleError
from lowbit.runtime.session import Session


class GuardedSession(Session):
    """Refuses to answer once the file has other bytes. Renaming another file over it changes nothing."""

    def __init__(self, bundle: Bundle, threads: int = 1) -> None:
        self._path, self._digest = bundle.path.resolve(), bundle.digest
        self._seen = self._path.stat()
        super().__init__(bundle, threads)

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        variables: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        self._check_file()
        results = super().run(feeds, outputs, variables)
        self._check_file()
        return results

    def _check_file(self) -> None:
        try:
            now, seen = self._path.stat(), self._seen
        except OSError:  # deleted or moved, and the mapping keeps its bytes
            return
        if not os.path.samestat(now, seen) or (now.st_size, now.st_mtime_ns) == (
            seen.st_size,
            seen.st_mtime_ns,
        ):
            return
        with contextlib.suppress(BundleError):
            if open_bundle(self._path).digest == self._digest:  # only touched
                self._seen = now
                return
        raise BundleError(f"{self._path.name} was overwritten while it was open; make a new Runner for it.")
