"""Seeded chains of small steps, each from a tensor of rank 3 to another, and valid at almost any size."""

import random
import re

import numpy as np

from support.models import normal, parse

WIDTH = 32
CONSTANTS = {
    **{f"i{n}".replace("-", "m"): np.array([n]) for n in (-10, -2, -1, 0, 1, 2, 3, 5, 40)},
    **{f"s{n}": np.array(n) for n in (0, 1, 2)},
    **{"end": np.array([2**63 - 1]), "start": np.array([-(2**63) + 1]), "flat": np.array([0, 0, -1])},
    **{"heads": np.array([0, 0, 4, 8]), "rows": np.array([-1, WIDTH]), "pads": np.array([0, 0, 1, 0, 0, 2])},
    **{"image_pads": np.array([0, 0, 1, 0, 0, 0, 2, 1]), "rows_pads": np.array([1, 0, 0, 0, 0, 0])},
    **{"zero": np.float32(0), "one": np.float32(1), "half": np.float32(0.5), "gain": 1 + normal(WIDTH) ** 2},
    **{"bias": normal(WIDTH), "W": normal(WIDTH, WIDTH) / 6, "K": normal(WIDTH, WIDTH, 3, 1) / 10},
}
# A step reads $x and writes $y. @ is a random axis, and A|B a random choice.
STEPS = [
    "$y = Tanh|Neg|Identity|Abs|Dropout($x)",
    "$y = Add|Sub|Mul($x, zero|one|half)",
    "$y = Softmax<axis = @>($x)",
    "$y = CumSum($x, s@)",
    "$y = Transpose<perm = [0,2,1]|[1,0,2]|[0,1,2]|[2,0,1]>($x)",
    "$t = Transpose<perm = [1, 0, 2]>($x) $u = Softmax<axis = @>($t) $y = Transpose<perm = [1, 0, 2]>($u)",
    "$m = ReduceMax|ReduceMean<axes = [@]>($x) $y = Sub|Max($x, $m)",
    "$m = ReduceSum($x, i@) $s = Shape($x) $y = Expand($m, $s)",
    "$y = Slice($x, i0|im2|im10, i1|i5|i40|end, i@)",
    "$y = Slice($x, i0, end, i@, i1|i2)",
    "$y = Slice($x, im1, start, i@, im1)",
    "$s = Shape($x) $n = Gather($s, i0|i1|i2) $y = Slice($x, i0, $n, i@)",
    "$t = Tanh($x) $y = Concat<axis = @>($x, $t)",
    "$e = Slice($x, i0, i0, i@) $y = Concat<axis = @>($e, $x)",
    "$y = Pad($x, pads|rows_pads)",
    "$y = Gather<axis = @>($x, i0|im1)",
    "$r = Concat<axis = 0>(i1|i2, i1, i1|i2) $y = Tile($x, $r)",
    "$s = Shape($x) $n = Gather($s, i@) $d = Add|Sub|Mul|Div|Min($n, im10|i2|i5) $a = Abs|Neg|Identity($d)"
    " $f = Cast<to = 1>($a) $g = Tanh($f) $y = Add($x, $g)",
    "$s = Shape($x) $n = Gather($s, s@) $r = Range(s0, $n, s1) $f = Cast<to = 1>($r) $m = ReduceMean($f)"
    " $y = Add($x, $m)",
    "$s = Shape($x) $f = Flatten<axis = @>($x) $m = Softmax<axis = 0|1>($f) $y = Reshape($m, $s)",
    "$s = Shape($x) $t = Transpose<perm = [0,2,1]|[1,0,2]>($x) $y = Reshape($t, $s)",
    "$s = Shape($x) $a = Gather($s, i0|i1|i2) $r = Concat<axis = 0>($a, i1, im1) $y = Reshape($x, $r)",
    "$s = Shape($x) $a = Gather($s, i0|i1|i2) $r = Concat<axis = 0>(im1, $a, i1) $y = Reshape($x, $r)",
    "$u = Unsqueeze($x, i@) $y = Reshape($u, flat)",
    "$u = Unsqueeze($x, i@) $t = Neg($u) $y = Squeeze($t, i@)",
    "$t = Transpose<perm = [0, 2, 1]>($x) $p = MatMul($x, $t) $y = Softmax($p)",
    "$s = Shape($x) $n = Gather($s, s@) $c = Greater($n, s2) $y = If<then_branch = a () => (float[] $p)"
    " { $p = Tanh($x) }, else_branch = b () => (float[] $q) { $q = Softmax<axis = @>($x) }>($c)",
    "$t = Neg($x) $q = SequenceConstruct($x, $t) $y = ConcatFromSequence<axis = @>($q)",
]
# These first bring the last axis to WIDTH, as $w.
LAYERS = [
    "$p = MatMul($w, W) $b = Add($p, bias) $r = Add($b, $w) $y = Relu|Sigmoid($r)",
    "$p = MatMul($w, W) $m = ReduceMean<axes = [@]>($w) $y = Add($p, $m)",
    "$t = Tanh($w) $a = Add($w, $t) $y = LayerNormalization($a, gain, bias)",
    "$s = Shape($w) $f = Reshape($w, rows) $g = Gemm($f, W, bias)"
    " $n = BatchNormalization($g, gain, bias, bias, gain) $y = Reshape($n, $s)",
    "$h = Reshape($w, heads) $q = Transpose<perm = [0, 2, 1, 3]>($h) $k = Transpose<perm = [0, 2, 3, 1]>($h)"
    " $s = MatMul($q, $k) $d = Mul($s, half) $p = Softmax<axis = 3|2>($d) $o = MatMul($p, $q)"
    " $t = Transpose<perm = [0, 2, 1, 3]>($o) $y = Reshape($t, flat)",
    "$t = Transpose<perm = [0, 2, 1]>($w) $i = Unsqueeze($t, i3) $p = Pad($i, image_pads, zero|one)"
    " $c = Conv<strides = [1|2, 1]>($p, K) $n = BatchNormalization($c, gain, bias, bias, gain)"
    " $m = MaxPool|AveragePool<kernel_shape = [1|2, 2], pads = [0, 0, 0, 0]>($n) $y = Squeeze($m, i3)",
]
_WIDEN = "$z = ReduceMean<axes = [2]>($x) $v = Mul($z, gain) $u = Add($v, bias) $w = Sin($u) "
_CHOICE = re.compile(r"(?:\w+|\[[\d,]+\])(?:\|(?:\w+|\[[\d,]+\]))+")


def random_graph(seed, most_steps=5):
    """Takes x of [n, t, 4]. Its float weights are exact in fp16."""
    rng, body = random.Random(seed), []
    for index in range(count := rng.randint(1, most_steps)):
        step = rng.choice(STEPS) if rng.random() < 0.75 else _WIDEN + rng.choice(LAYERS)
        step = _CHOICE.sub(lambda found: rng.choice(found[0].split("|")), step)
        step = step.replace("@", rng.choice("01122")).replace("$x", f"y{index - 1}" if index else "x")
        body.append(re.sub(r"\$(\w)", rf"\g<1>{index}_", step).replace(f"y{index}_", f"y{index}"))
    text = f"g (float[n, t, 4] x) => (float[] y) {{ {' '.join(body)} y = Identity(y{count - 1}) }}"
    exact = {
        k: v.astype(np.float16).astype(v.dtype) if v.dtype.kind == "f" else v for k, v in CONSTANTS.items()
    }
    return parse(text, 17, **exact)
