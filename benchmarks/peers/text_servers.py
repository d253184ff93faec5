"""The embeddings servers that race, and the files and command that each needs."""

import shutil
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

from huggingface_hub import snapshot_download

import lowbit
from benchmarks import datasets, wires
from benchmarks.datasets import Feeds
from benchmarks.peers.engines import ORT_INT8
from benchmarks.peers.servers import Peer, Running, free_port, started
from lowbit.runtime.quota import cpu_quota

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
_HERE = Path(__file__).parent


def prepare(models: Path, environments: Path, work: Path) -> list[Peer]:
    """lowbit first, and then each peer with each of its settings."""
    work, cpus = (work / "text-serving").absolute(), cpu_quota()
    folder = work / "repository"
    if not (folder / "model.safetensors").exists():
        snapshot_download(
            REPOSITORY, local_dir=folder, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]
        )
    lowbit.compile(folder, bundle := work / "model.lowbit")
    converted = ORT_INT8.converted(datasets.model_file(models, "minilm.onnx"), work.parent)
    int8 = Path(shutil.copyfile(converted / "model.onnx", folder / "model_quantized.onnx"))
    gguf = work / "model.gguf"
    subprocess.run([environments / "gguf/bin/python", _HERE / "to_gguf.py", folder, gguf], check=True)
    return [
        Peer("lowbit", "int8", bundle),
        *(Peer("llama.cpp", "8 bits", gguf, threads=cpus, batch=slots) for slots in (4, 32)),
        Peer("Infinity", ORT_INT8.name, folder, threads=cpus, batch=32),
        Peer("mosec", ORT_INT8.name, int8, threads=cpus),
        *(Peer("mosec", ORT_INT8.name, int8, workers=cpus, batch=batch) for batch in (1, 8)),
    ]


def running(peer: Peer, environments: Path, probe: Feeds) -> AbstractContextManager[Running]:
    port, programs = free_port(), (environments / peer.server.lower() / "bin").absolute()
    variables, address = peer.variables(port), ["--host", "127.0.0.1", "--port", port]
    if peer.server == "lowbit":
        command = [*peer.command, peer.model, *address]
    elif peer.server == "llama.cpp":
        command = [programs / "llama-server", "--model", peer.model, "--embedding", "--log-disable", *address]
        command += ["--threads", peer.threads, "--parallel", peer.batch, "--ctx-size", 512 * peer.batch]
        command += ["--cache-ram", 0, "--no-cache-prompt"]
    elif peer.server == "Infinity":
        # It finds the ONNX file of a local model only from inside its folder.
        command = ["env", "-C", peer.model, programs / "infinity_emb", "v2", "--model-id", "."]
        command += ["--served-model-name", "model", "--pooling-method", "mean"]
        command += ["--engine", "optimum", "--device", "cpu", "--url-prefix", "/v1", "--no-model-warmup"]
        command += ["--batch-size", peer.batch, "--log-level", "error", *address]
        variables |= {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
        variables["HF_HOME"] = variables["INFINITY_HOME"] = str(peer.model.parent / "infinity")
    else:
        command = [programs / "python", _HERE / "mosec_text_app.py"]
        variables |= {
            "PEER_TOKENIZER": str(peer.model.parent / "tokenizer.json"),
            "TOKENIZERS_PARALLELISM": "false",
        }
    return started(command, variables, port, wires.EMBEDDINGS, probe)
