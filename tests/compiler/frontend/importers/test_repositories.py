"""What a repository's files say about pooling, prompts, tokenizers and scores, and what is refused."""

import importlib.util
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import lowbit
from lowbit.bundle.reader import open_bundle
from lowbit.compiler.frontend.hub import repository_name
from support.repositories import WIDTH, ImageModel, TextModel, edit_json, embedder, sigmoid, unit, write_json

TEXT = "red fox a dog"
MEAN = ("Pooling", {"pooling_mode": "mean"})


def pooled(x, start=0):
    """Every mode, in the order in which the old flags concatenate them."""
    weights = np.arange(1, len(x) + 1)[start:]
    x = x[start:]
    return np.concatenate(
        [x[0], x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weights @ x / weights.sum(), x[-1]]
    )


def test_the_old_pooling_flags_concatenate_in_order(tmp_path, compiled):
    names = [
        "lasttoken",
        "weightedmean_tokens",
        "mean_sqrt_len_tokens",
        "mean_tokens",
        "max_tokens",
        "cls_token",
    ]
    model = TextModel(tmp_path / "m").with_modules(
        ("Pooling", {f"pooling_mode_{name}": True for name in names})
    )
    runner = compiled(model)
    np.testing.assert_allclose(runner.embed(TEXT), pooled(model.hidden(TEXT)), atol=1e-5)
    ids = np.array([[*model.tokens(TEXT)[0], 0, 0]])
    padded = runner.run({"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids})
    np.testing.assert_allclose(padded["embedding"][0], pooled(model.hidden(TEXT)), atol=1e-5)


def test_a_prompt_can_be_the_default_and_be_left_out_of_the_pooling(tmp_path, compiled):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    model = TextModel(tmp_path / "m").with_modules(
        ("Pooling", {"pooling_mode": modes, "include_prompt": False}),
        prompts={"query": "query: ", "plain": ""},
        default_prompt_name="query",
    )
    runner = compiled(model)
    np.testing.assert_allclose(runner.embed(TEXT), pooled(model.hidden(f"query : {TEXT}"), 3), atol=1e-5)
    np.testing.assert_allclose(runner.embed(TEXT, prompt_name="plain"), pooled(model.hidden(TEXT)), atol=1e-5)
    with pytest.raises(lowbit.LowbitError, match=r"no prompt 'x'; choose from \['query', 'plain'\]"):
        runner.embed(TEXT, prompt_name="x")


def test_modules_run_in_their_listed_order_and_dense_is_tanh_unless_stated(tmp_path, compiled):
    rng = np.random.default_rng(1)
    first, bias, second = (rng.normal(size=shape).astype(np.float32) for shape in ((8, WIDTH), 8, (5, 8)))
    plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    model = TextModel(tmp_path / "m").with_modules(
        MEAN,
        ("Normalize",),
        ("Dense", {}, {"linear.weight": first, "linear.bias": bias}),
        ("Dense", plain, {"linear.weight": second}),
        truncate_dim=4,
    )
    expected = second @ np.tanh(first @ model.vector(TEXT) + bias)
    np.testing.assert_allclose(compiled(model).embed(TEXT), expected[:4], atol=1e-5)


@pytest.mark.parametrize(("pooling", "row"), [("cls", 0), ("last", -1)])
def test_the_option_pools_a_model_that_does_not_say_how(pooling, row, tmp_path, compiled):
    model = TextModel(tmp_path / "m")
    np.testing.assert_allclose(
        compiled(model, pooling=pooling).embed(TEXT), model.hidden(TEXT)[row], atol=1e-5
    )


def test_tokenizer_json_neither_pads_nor_sets_the_limit_and_its_case_is_overruled(tmp_path, compiled):
    model = embedder(tmp_path / "m")
    compiled(model)
    tokenizer = json.loads(bytes(open_bundle(tmp_path / "model.lowbit").member("tokenizer.json")))
    tokenizer["truncation"] = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    tokenizer["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    write_json(model.folder / "tokenizer.json", tokenizer)
    write_json(model.folder / "sentence_bert_config.json", {"max_seq_length": 6})
    edit_json(model.folder / "tokenizer_config.json", do_lower_case=False)
    runner = compiled(model)
    expected = [model.vector(TEXT), model.vector("[UNK] fox")]
    np.testing.assert_allclose(runner.embed([TEXT, "Red fox"]), expected, atol=2e-6)
    with pytest.raises(lowbit.LowbitError, match="7 tokens, and the model's limit is 6"):
        runner.embed(TEXT + " a")


@pytest.mark.parametrize(
    ("problem", "activation"), [("multi_label_classification", sigmoid), ("regression", lambda x: x)]
)
def test_the_problem_type_chooses_the_activation(problem, activation, tmp_path, compiled):
    model = TextModel(tmp_path / "m", labels=("x", "y"), problem_type=problem)
    expected = sorted(activation(model.logits(TEXT)), reverse=True)
    np.testing.assert_allclose(compiled(model).classify(TEXT).scores, expected, atol=2e-6)


def test_the_repositorys_onnx_file_is_used_even_in_an_old_opset(tmp_path, compiled):
    model = embedder(tmp_path / "m")
    edit_json(model.folder / "config.json", model_type="unheard-of")
    table = model.weights["embeddings.word_embeddings.weight"]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])],
        "table",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT32, ["batch", "sequence"])],
        [helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["batch", "sequence", WIDTH])],
        [numpy_helper.from_array(table, "table")],
    )
    (model.folder / "onnx").mkdir()
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    onnx.save(proto, model.folder / "onnx/model.onnx", save_as_external_data=True, location="data")
    expected = unit(table[model.tokens(TEXT)[0]].mean(axis=0))
    np.testing.assert_allclose(compiled(model).embed(TEXT), expected, atol=1e-6)


def _config(**changes):
    return lambda model: edit_json(model.folder / "config.json", **changes)


def _file(name, content):
    return lambda model: (model.folder / name).write_text(content)


def _without(name):
    return lambda model: (model.folder / name).unlink()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (_without("modules.json"), {}, "does not say how its tokens are pooled.*--pooling"),
        (_without("model.safetensors"), {}, "does not open pickled checkpoints.*safetensors"),
        (_without("config.json"), {}, "has no config.json"),
        (_without("vocab.txt"), {}, "has no tokenizer.json.*save_pretrained"),
        (_without("1_Pooling/config.json"), {}, "has no 1_Pooling/config.json"),
        (_file("config.json", "{"), {}, "config.json in .* cannot be used"),
        (_file("tokenizer.json", "{}"), {}, "The tokenizer cannot be used"),
        (_file("model.safetensors", "version https://git-lfs"), {}, "git lfs pull"),
        (_file("model.safetensors", "cut short"), {}, "model.safetensors in .* is damaged"),
        (_file("vocab.txt", "[UNK]\n[CLS]\n[SEP]\n" + "\n".join(map(str, range(99)))), {}, "ids up to 101"),
        (_config(auto_map={"AutoModel": "own.Model"}), {}, "code of its own, which lowbit never runs"),
        (_config(position_embedding_type="relative_key"), {}, "'relative_key' position embeddings"),
        (_config(num_hidden_layers=3), {}, "no weight 'encoder.layer.2"),
        (_config(hidden_size=64), {}, r"has shape \[24, 32\]"),
        (_config(quantization_config={"bits": 4}), {}, "already quantized"),
        (lambda model: model.with_modules(MEAN, ("LSTM",)), {}, "module sentence_transformers.models.LSTM"),
        (lambda model: model.with_modules(("Pooling", {"pooling_mode": "new"})), {}, "pooling mode 'new'"),
        (lambda model: model.with_modules(("Normalize",)), {}, "do not start by pooling"),
        (_config(), {"pooling": "cls"}, "trained with mean pooling"),
        (_config(), {"task": "classify"}, "has no classifier"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_the_reason(change, options, message, tmp_path, compiled):
    model = embedder(tmp_path / "m")
    change(model)
    with pytest.raises(lowbit.LowbitError, match=message):
        compiled(model, **options)


def test_other_kinds_of_model_are_refused_with_the_way_forward(tmp_path, compiled):
    with pytest.raises(lowbit.LowbitError, match=r"is a BertForTokenClassification.*call it with tensors"):
        compiled(TextModel(tmp_path / "a", architectures=["BertForTokenClassification"]))
    with pytest.raises(lowbit.LowbitError, match="gives 3 scores for a pair"):
        compiled(TextModel(tmp_path / "b", labels=("x", "y", "z")), task="rerank")
    with pytest.raises(lowbit.LowbitError, match=r"NewImageProcessor.*call it with tensors"):
        compiled(ImageModel(tmp_path / "c", image_processor_type="NewImageProcessor"))
    with pytest.raises(lowbit.LowbitError, match="and not an ONNX file"):
        lowbit.compile(tmp_path / "c/model.onnx", tmp_path / "out.lowbit", task="classify")


@pytest.mark.parametrize("mode", ["max", ["cls", "mean"]])
def test_pooling_that_only_text_has_is_refused_for_images(tmp_path, compiled, mode):
    model = ImageModel(tmp_path / "m")
    TextModel.with_modules(model, ("Pooling", {"pooling_mode": mode}))
    with pytest.raises(lowbit.LowbitError, match="pools an image's patches by"):
        compiled(model)


@pytest.mark.skipif(importlib.util.find_spec("torch") is not None, reason="PyTorch is installed")
def test_another_architecture_names_the_extra(tmp_path, compiled):
    model = embedder(tmp_path / "m")
    edit_json(model.folder / "config.json", model_type="modernbert")
    with pytest.raises(lowbit.LowbitError, match=r"needs PyTorch.*\[torch\]"):
        compiled(model)


def test_an_address_names_a_repository_or_a_file():
    assert repository_name("hf://a/b") == repository_name("hf://models/a/b/") == ("a/b", None)
    assert repository_name("hf://a/b@refs/pr/3") == ("a/b", "refs/pr/3")
    assert [repository_name(text) for text in ("hf://a/b/m.onnx", "hf://a/m.onnx", "a/b")] == [None] * 3
