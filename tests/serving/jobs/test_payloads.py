import numpy as np

from lowbit.serving.jobs.payloads import JobOptions, pack, unpack

# As release 0.1.0 wrote it. Idempotency fingerprints hash these bytes, so writing must not change either.
STORED = bytes.fromhex(
    "9283a26964a161a76f75747075747381a179c3af74696d656f75745f7365636f6e6473cb3ff800000000000082a17894"
    "a7666c6f61743136920102c404003c00c0c0a17394a66f626a6563749101c40091a2c3a9"
)
OPTIONS = JobOptions("a", {"y": True}, 1.5)
TENSORS = {"x": np.float16([[1, -2]]), "s": np.array(["é"], object)}


def test_the_stored_form_is_unchanged():
    assert pack(OPTIONS, TENSORS) == STORED
    options, tensors = unpack(STORED)
    assert (options, list(tensors)) == (OPTIONS, list(TENSORS))
    for name, value in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], value, strict=True)
