"""Records the names that programs use, and command lines that between them have every flag."""

import re
from pathlib import Path

from compatibility import surface
from support.server import Server

_COMMAND_LINES = """
--version
compile model.onnx -o a.lowbit --precision fp8 --fp8-format e4m3fn --activations fp8 --exact --keep table
compile model.onnx --output b.lowbit --group-size 32 --calibration calibration.npz --max-error 0.5
compile model.onnx -o c.lowbit --variable offset=remote --input-shape x=-1,3,64 --pass int64_to_int32 \
    --skip-pass gelu_pattern
compile reranker -o g.lowbit --precision int8 --task rerank --calibration none
compile embedder -o g.lowbit --pooling mean --calibration texts.txt --min-cosine 0.5
compile classifier -o g.lowbit --calibration texts.txt --min-agreement 0.1
eval g.lowbit --source classifier --data texts.txt --max-error 9 --min-agreement 0.1 --min-cosine 0.1 --json
inspect a.lowbit --json --html a.html
export a.lowbit -o a.onnx
export a.lowbit --output a.onnx
bench a.lowbit --seconds 0.01 --concurrency 1 --threads 1 --input-shape x=1,3,64 --api-key caller
bench a.lowbit --seconds 0.01 --baseline model.onnx
example conv-gelu -o d.lowbit --weights conv.npz --batch 1 --in-channels 2 --out-channels 2 --kernel 3
example conv-gelu --output d.lowbit --height 6 --width 6 --stride 2 --padding 1,0 --dilation 1 --groups 2 \
    --log2-scale 2 --fp8-format e5m2fnuz --placement remote --seed 1
example matmul-add -o e.lowbit --batch 1 --channels 2
example matmul-add --output e.lowbit --rows 2 --depth 4 --columns 2
example int4-linear -o f.lowbit --weights linear.npz --in-features 64 --out-features 16
example int4-linear --output f.lowbit --in-features 32 --out-features 16 --group-size 16 --exact \
    --placement replicated --seed 1
example int8-linear -o f.lowbit --weights linear.npz --in-features 64 --out-features 16
example int8-linear --output f.lowbit --exact --placement replicated --seed 1
"""
# The other options of `lowbit serve` get the defaults that its help shows. True marks a switch.
_SERVE_VALUES = {
    "--port": "0",
    "--grpc-port": "0",
    "--truncate": True,
    "--data-dir": "elsewhere",
    "--access-log": True,
    "--watch": True,
    "--workers": "1",
    "--threads": "1",
    "--max-jobs": "1",
    "--api-key": surface.API_KEY,
    "--admin-key": surface.ADMIN_KEY,
    "--trusted-origins": "http://localhost:1",
    "--max-worker-memory-bytes": "64GB",
    "--max-compile-memory-bytes": "64GiB",
}
# They need PostgreSQL, or a certificate that would expire.
_NOT_RUN = {"--help", "--jobs-db", "--tls-cert-file", "--tls-key-file"}


def record_programs(folder, docs, feeds):
    lines = [line.split() for line in _COMMAND_LINES.strip().splitlines()]
    for line in lines:
        surface.output_of(*line)
    help_text = " ".join(surface.output_of("serve", "--help").split())
    defaults = re.findall(r"env var: LOWBIT_(\w+); default: ([^\]]+)\]", help_text)
    options = {f"--{name.lower().replace('_', '-')}": value for name, value in defaults} | _SERVE_VALUES

    flags = {" ".join(command): surface.flags_of(command) for command in _commands()}
    for command, listed in flags.items():
        used = {
            word
            for line in [*lines, ["serve", *options]]
            if " ".join(line).startswith(command)
            for word in line
        }
        missing = set(listed) - used - _NOT_RUN
        assert not missing, f"Add {missing} to a command line of `lowbit {command}`."

    bundle = folder / "bundles/fp16.lowbit"
    Path("m.lowbit").write_bytes(bundle.read_bytes())
    with Server(Path("programs"), "../m.lowbit", *surface.as_arguments(options)) as server:
        errors, metrics = surface.errors_and_metrics(server, feeds)
        names, routes = surface.python_names(server, bundle, feeds), surface.routes(server)
    documented = re.findall(r"`(lowbit_\w+_\w+|lowbit_workers)`", (docs / "serving.md").read_text())
    for name in set(documented) - {"lowbit_background_errors_total"}:  # which has no sample until an error
        assert any(metric.startswith(name) for metric in metrics), f"No sample of {name} was seen."

    # These take any text, or need PostgreSQL: the tests look at their effects.
    free_text = {f"LOWBIT_{name}" for name in ("PATHS", "HOST", "DATA_DIR", "TRUSTED_ORIGINS", "JOBS_DB")}
    variables = sorted(set(re.findall(r"LOWBIT_\w+", help_text)) - free_text)
    assert all(map(surface.refuses_variable, variables))
    rows = re.findall(r"^\| \d{3}[\d, ]* \| (.*?) \|", (docs / "http.md").read_text(), re.MULTILINE)
    return {
        "command_lines": lines,
        "flags": flags,
        "serve_options": options,
        "checked_variables": variables,
        "python": names,
        "routes": routes,
        "errors": errors,
        "error_codes": re.findall(r"`(\w+)`", " ".join(rows)),
        "metrics": metrics,
    }


def _commands(parent=()):
    yield parent
    listing = surface.output_of(*parent, "--help").partition("Commands:")[2]
    for name in re.findall(r"^  ([a-z][\w-]*)", listing, re.MULTILINE):
        yield from _commands((*parent, name))
