import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lowbit.workers.frames import FrameDecoder, FrameEncoder
from lowbit.workers.messages import Batch, Step, ToWorker
from support.bundles import ECHO_TYPES

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
ARRAYS = hnp.arrays(st.sampled_from(ECHO_TYPES[:-1]), SHAPES) | hnp.arrays(object, SHAPES, elements=st.text())


@seeded
@given(st.lists(ARRAYS, min_size=1, max_size=4), st.integers(1, 300))
def test_frames_survive_any_split(arrays, read_bytes):
    encoder, decoder = FrameEncoder(), FrameDecoder(ToWorker)
    steps = [Step([Batch([{"a": array, "b": array.T}], ())]) for array in arrays]
    stream = b"".join(part for step in steps for part in encoder.encode(step))
    reads = [stream[start : start + read_bytes] for start in range(0, len(stream), read_bytes)]
    received = [step.batches[0].members[0] for read in reads for step in decoder.feed(read)]
    for feeds, array in zip(received, arrays, strict=True):
        np.testing.assert_array_equal(feeds["a"], array, strict=True)
        np.testing.assert_array_equal(feeds["b"], array.T, strict=True)
        assert feeds["b"].flags.aligned
