"""Inputs that are correlated, as real ones are, and models for which that matters."""

import numpy as np

from support.models import error, normal, parse, stock


def correlated(count, depth=64, seed=0):
    """Rows near a subspace that is the same for every seed."""
    latent, mixing = normal(count, depth // 8, seed=seed), normal(depth // 8, depth, seed=99)
    return latent @ mixing + 0.05 * normal(count, depth, seed=seed)


def smooth_images(count, channels, *sizes, seed=0):
    """Neighbouring pixels and channels are alike."""
    images = np.moveaxis(normal(count, *sizes, 4, seed=seed) @ normal(4, channels, seed=99), -1, 1)
    for axis in range(2, images.ndim):
        images = images.cumsum(axis)
    return np.ascontiguousarray(images + 0.05 * normal(*images.shape, seed=seed))


def error_on(compiled, **feeds):
    return error(compiled.run(**feeds)["y"], stock(compiled.source, feeds)["y"])


def weights_of(compiled, depth=64):
    """What an --exact bundle of one product multiplies by."""
    return compiled.run(x=np.eye(depth, dtype=np.float32))["y"]


def branches(gains=(1, 0.3, 0.1, 0.03, 0.01)):
    """A sum of products, which matter as much as their gains."""
    nodes = [
        f"[branch{i}] p{i} = MatMul(x, W{i})  t{i} = Sin(p{i})  s{i} = Mul(t{i}, g{i})"
        for i in range(len(gains))
    ]
    terms = ", ".join(f"s{i}" for i in range(len(gains)))
    return parse(
        f"g (float[n, 64] x) => (float[n, 64] y) {{ {' '.join(nodes)}  y = Sum({terms}) }}",
        **{f"W{i}": normal(64, 64, seed=i) / 16 for i in range(len(gains))},
        **{f"g{i}": np.float32(gain) for i, gain in enumerate(gains)},
    )


def tokens_model(length="t"):
    """Looks tokens up, and mixes into each the sum of those that the mask leaves."""
    return parse(
        f"""g (int64[n, {length}] ids, int64[n, {length}] mask) => (float[n, {length}, 32] y) {{
            e = Gather(table, ids)  m = Cast<to=1>(mask)  column = Unsqueeze(m, last)  real = Mul(e, column)
            context = ReduceSum(real, middle)  h = Add(e, context)  y = MatMul(h, W)
        }}""",
        table=correlated(100),
        W=normal(64, 32),
        last=np.array([2]),
        middle=np.array([1]),
    )


def sentences(count=40, longest=12, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 100, rng.integers(3, longest + 1)) for _ in range(count)]


def padded(rows, length=12, filler=0):
    ids = np.stack([np.pad(row, (0, length - len(row)), constant_values=filler) for row in rows])
    mask = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    return {"ids": ids, "mask": mask.astype(np.int64)}
