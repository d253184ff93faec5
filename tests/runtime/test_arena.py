"""Giving working memory back. The arena belongs to a whole process, so the test starts one."""

import subprocess
import sys

PROGRAM = """
import numpy, onnx.parser, psutil
from lowbit.runtime import arena, engine

arena.share_arena()
model = engine.Engine(onnx.parser.parse_model(arena.TINY_MODEL), {})
model.run({"x": numpy.zeros(10_000_000, numpy.float32)})
before = psutil.Process().memory_info().rss
arena.shrink_arena()
print(before - psutil.Process().memory_info().rss)
"""


def test_even_the_only_block_is_freed():
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM])) > 36e6
