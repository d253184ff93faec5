"""A model's answers by its own library. It runs in the environment that has PyTorch.

Reads {"name", "kind", "inputs"} from its standard input, and writes {"answers", "ids", "labels"} to a file.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image


def embed(name, texts):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    if "roberta" in name:  # It would take the two positions that belong to the padding as usable.
        model.max_seq_length = 512
    ids = [model.preprocess([text])["input_ids"][0].tolist() for text in texts]
    return {"answers": model.encode(texts, batch_size=4).tolist(), "ids": ids}


def rerank(name, pairs):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(name, device="cpu")
    ids = [model.preprocess([pair])["input_ids"][0].tolist() for pair in pairs]
    return {
        "answers": model.predict(pairs, batch_size=4, activation_fn=torch.nn.Sigmoid()).tolist(),
        "ids": ids,
    }


def classify(name, texts):
    pipeline = transformers.pipeline("text-classification", name, top_k=None, truncation=True)
    answers = pipeline(texts)
    return {
        "answers": [[each["score"] for each in answer] for answer in answers],
        "labels": [answer[0]["label"] for answer in answers],
        "ids": pipeline.tokenizer(texts, truncation=True)["input_ids"],
    }


def pixel_values(name, paths):
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    return (processor(Image.open(path).convert("RGB"), return_tensors="pt") for path in paths)


def embed_images(name, paths):
    model = transformers.AutoModel.from_pretrained(name)
    return {"answers": [model(**feeds).pooler_output[0].tolist() for feeds in pixel_values(name, paths)]}


def classify_images(name, paths):
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        logits = [model(transform(Image.open(path).convert("RGB"))[None])[0] for path in paths]
        label = timm.data.ImageNetInfo().index_to_description
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        logits = [model(**feeds).logits[0] for feeds in pixel_values(name, paths)]
        label = model.config.id2label.get
    return {
        "answers": [each.softmax(0).topk(5).values.tolist() for each in logits],
        "labels": [label(int(each.argmax())) for each in logits],
    }


if __name__ == "__main__":
    order = json.load(sys.stdin)
    with torch.inference_mode():
        Path(sys.argv[1]).write_text(json.dumps(globals()[order["kind"]](order["name"], order["inputs"])))
