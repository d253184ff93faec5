"""Writes a BERT folder from the hub as llama.cpp's file, at 8 bits: to_gguf.py FOLDER FILE."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

folder = Path(sys.argv[1])
config = json.loads((folder / "config.json").read_text("utf-8"))
writer = gguf.GGUFWriter(sys.argv[2], "bert")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_layer_norm_eps(config["layer_norm_eps"])
writer.add_causal_attention(False)
writer.add_pooling_type(gguf.PoolingType.MEAN)

# llama.cpp marks the pieces that start a word, where WordPiece marks those that continue one.
words = (folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
special = {word for word in words if word[0] + word[-1] == "[]"}
writer.add_tokenizer_model("bert")
writer.add_token_list([w if w in special else w[2:] if w.startswith("##") else f"\u2581{w}" for w in words])
writer.add_token_type_count(config["type_vocab_size"])
writer.add_bos_token_id(words.index("[CLS]"))
writer.add_sep_token_id(words.index("[SEP]"))
writer.add_unk_token_id(words.index("[UNK]"))
writer.add_pad_token_id(words.index("[PAD]"))

names, q8 = (
    gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"]),
    gguf.GGMLQuantizationType.Q8_0,
)
for name, tensor in load_file(folder / "model.safetensors").items():
    if name.startswith(("pooler", "embeddings.position_ids")):
        continue
    new = names.get_name(name, (".weight", ".bias"))
    if tensor.ndim == 2 and not new.startswith(("position", "token_types")):
        writer.add_tensor(new, gguf.quantize(tensor, q8), raw_dtype=q8)
    else:
        writer.add_tensor(new, tensor)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
