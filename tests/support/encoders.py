"""A small encoder, as exporters write one."""

import numpy as np

from support.models import normal, parse

WIDTH, LONGEST = 64, 300
MEAN = """weight = Unsqueeze(kept, two)  weighted = Mul(h2, weight)  total = ReduceSum(weighted, one)
    count = ReduceSum(weight, one)  y = Div(total, count)"""


def encoder(head=MEAN, positions="Slice(places, zero, length, zero)", between="Identity(q)", heads="heads"):
    """Two layers. The outputs are each token's state, and ``y``, which ``head`` makes from it."""
    weights, layers = {}, ""
    for i in (0, 1):
        weights |= {f"w{name}{i}": normal(WIDTH, WIDTH, seed=ord(name) + i) / 8 for name in "qkvof"}
        layers += "".join(f"{name}{i} = MatMul(h{i}, w{name}{i})  " for name in "qkv")
        layers += f"""r{i} = {between.replace("(q", f"(q{i}")}
            qs{i} = Reshape(r{i}, {heads})  qh{i} = Transpose<perm = [0, 2, 1, 3]>(qs{i})
            ks{i} = Reshape(k{i}, {heads})  kh{i} = Transpose<perm = [0, 2, 3, 1]>(ks{i})
            vs{i} = Reshape(v{i}, {heads})  vh{i} = Transpose<perm = [0, 2, 1, 3]>(vs{i})
            raw{i} = MatMul(qh{i}, kh{i})  scores{i} = Add(raw{i}, bias)  p{i} = Softmax(scores{i})
            oh{i} = MatMul(p{i}, vh{i})  os{i} = Transpose<perm = [0, 2, 1, 3]>(oh{i})
            o{i} = Reshape(os{i}, joined)  a{i} = MatMul(o{i}, wo{i})  sum{i} = Add(a{i}, h{i})
            n{i} = LayerNormalization(sum{i}, gain)  f{i} = MatMul(n{i}, wf{i})
            g{i} = Tanh(f{i})  h{i + 1} = Add(g{i}, n{i})  """
    return parse(
        f"""g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, {WIDTH}] h2, float[] y) {{
            length = Shape<start = 1>(input_ids)  place = {positions}
            sizes = Shape(attention_mask)  computed_heads = Concat<axis = 0>(sizes, split)
            word = Gather(words, input_ids)  h0 = Add(word, place)
            kept = Cast<to = 1>(attention_mask)  hidden = Sub(kept, unit)  low = Mul(hidden, large)
            bias = Unsqueeze(low, middle)  {layers}  {head}
        }}""",
        words=normal(50, WIDTH),
        places=normal(LONGEST, WIDTH, seed=1),
        gain=normal(WIDTH) / 8 + 1,
        unit=np.float32(1),
        large=np.float32(1e4),
        zero=np.array([0]),
        one=np.array([1]),
        two=np.array([2]),
        last=np.array([-1]),
        middle=np.array([1, 2]),
        heads=np.array([0, 0, 4, WIDTH // 4]),
        split=np.array([-1, WIDTH // 4]),
        joined=np.array([0, 0, WIDTH]),
        **weights,
    )


def tokens(rows, length, padding=0):
    mask = np.ones((rows, length), np.int64)
    mask[-1, length - padding :] = 0
    return {
        "input_ids": np.random.default_rng(length).integers(0, 50, (rows, length)),
        "attention_mask": mask,
    }
