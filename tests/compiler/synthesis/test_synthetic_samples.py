import numpy as np
import pytest

from compiler.correlated import error_on
from lowbit.compiler.frontend.model import prepare
from lowbit.compiler.frontend.source import load_source
from lowbit.compiler.options import Options
from lowbit.compiler.pipeline import CompileRequest
from lowbit.compiler.samples.reference import run_source
from lowbit.compiler.synthesis.trials import Hints, choose_trials
from support.models import Compiled, build, linear, normal, parse


def trials_for(source):
    model = prepare(load_source(source), {}, ())
    return choose_trials(model, run_source(model, None, False), Hints())


def stacked(samples, name="x"):
    return np.concatenate([each[name] for each in samples])


def convolutional(gain=1.0, first="scaled = Identity(x)", x="float[n, 3, h, w]", **constants):
    """Its first layer's channels have a spread of about 1 where pixels have a spread of ``1 / gain``."""
    return parse(
        f"g ({x} x) => (float[n, 16, a, b] y) {{ {first}  y = Conv(scaled, W) }}",
        W=normal(16, 3, 3, 3) / 27**0.5 * gain,
        **constants,
    )


STANDARDISE = "centred = Sub(x, mean)  scaled = Div(centred, spread)"


@pytest.mark.parametrize(
    ("model", "low", "high"),
    [
        (convolutional(), -2.1, 2.6),
        (convolutional(1 / 60, "scaled = Cast<to=1>(x)", "uint8[n, 3, h, w]"), 0, 255),
        (convolutional(1 / 60), -124, 151),
        (convolutional(1, STANDARDISE, mean=np.float32(115), spread=np.float32(58)), 0, 255),
        (convolutional(1, STANDARDISE, mean=np.float32(0.45), spread=np.float32(0.22)), 0, 1),
        (convolutional(1, "scaled = Transpose<perm=[0, 3, 1, 2]>(x)", "float[n, h, w, 3]"), -2.1, 2.6),
    ],
)
def test_images_are_in_the_range_that_the_model_expects(model, low, high):
    trials = trials_for(model)
    images = stacked(trials.checking.feeds).astype(np.float64)
    assert "photograph-like" in trials.synthetic
    assert (images.min(), images.max()) == pytest.approx((low, high), abs=0.1 * (high - low))
    assert np.corrcoef(images[:, :, 1:].ravel(), images[:, :, :-1].ravel())[0, 1] > 0.7


def text_model(longest):
    return parse(
        """g (int64[n, t] ids, int64[n, t] attention_mask, int64[n, t] token_type_ids) => (float[n, t, 8] y) {
            words = Gather(table, ids)  kinds = Gather(segments, token_type_ids)
            length = Shape<start=1>(ids)  places = Slice(positions, zero, length)
            y = Sum(words, kinds, places)
        }""",
        table=normal(30522, 8),
        segments=normal(2, 8),
        positions=normal(longest, 8),
        zero=np.array([0]),
    )


def test_text_is_framed_and_follows_zipfs_law():
    trials = trials_for(text_model(512))
    for sample in (*trials.checking.feeds, *trials.fitting()):
        assert (sample["ids"][:, [0, -1]] == [101, 102]).all()
        assert sample["attention_mask"].all()
        assert not sample["token_type_ids"].any()
    words = np.concatenate([each["ids"][0, 1:-2] for each in trials.checking.feeds])
    assert np.median(words) < 3000 < words.max()
    assert len({each["ids"].shape for each in trials.checking.feeds}) > 1


def test_text_is_no_longer_than_the_model_takes(tmp_path):
    compiled = build(tmp_path, text_model(30), "int8")
    assert (compiled.report.sampled, compiled.report.samples > 8) == ("text-like token ids", True)


def test_features_follow_the_graphs_own_standardisation():
    mean, spread = np.linspace(0, 5000, 64, dtype=np.float32), np.geomspace(0.01, 100, 64, dtype=np.float32)
    model = parse(
        f"g (float[n, 64] x) => (float[n, 32] y) {{ {STANDARDISE}  y = MatMul(scaled, W) }}",
        mean=mean,
        spread=spread,
        W=normal(64, 32),
    )
    standard = (stacked(trials_for(model).fitting()) - mean) / spread
    assert (standard.mean(), standard.std()) == pytest.approx((0, 1), abs=0.05)


def test_a_wider_range_is_tried_where_the_outputs_do_not_move():
    model = parse(
        "g (float[n, 64] x) => (float[n, 32] y) { h = MatMul(x, W)  low = Sub(h, high)  y = Relu(low) }",
        W=normal(64, 32) / 8,
        high=np.float32(20),
    )
    assert all(each["y"].any() for each in trials_for(model).checking.expected[:2])


def test_nothing_that_is_checked_is_fitted():
    trials = trials_for(convolutional())
    assert not {x.tobytes() for x in stacked(trials.fitting())} & {
        x.tobytes() for x in stacked(trials.checking.feeds)
    }


def test_a_callers_samples_and_meanings_take_the_place_of_guesses(tmp_path):
    rows = normal(400, 4) @ normal(4, 64)
    hints = Hints([{"x": row[None]} for row in rows[:200]], "sentences", {"y": "vector"})
    report = CompileRequest(linear(), Options(precision="int4"), hints=hints).compile(path := tmp_path / "m")
    assert (report.measured_on, report.sampled, report.outputs[0].agreement) == ("made-up", "sentences", None)
    assert error_on(Compiled(linear(), path, report), x=rows[200:]) < 0.04
