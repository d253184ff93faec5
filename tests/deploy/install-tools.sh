#!/bin/sh
# Installs what the deployment tests run into the folder $1. It needs Debian, micromamba, and root for apt.
set -eu
mkdir -p "$1"
tools=$(cd "$1" && pwd)
cd "$(dirname "$0")/../.."

command -v micromamba > /dev/null || { echo "Install micromamba, which fetches the Kubernetes tools." >&2; exit 1; }
[ -x "$tools/conda/bin/shellcheck" ] || micromamba create --yes --quiet --prefix "$tools/conda" --channel conda-forge \
    actionlint docker-compose etcd kubernetes-client kubernetes-helm kubernetes-server shellcheck

if [ ! -x "$tools/debian/usr/bin/promtool" ]; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends buildah iproute2 mmdebstrap
    ls /usr/lib/postgresql/*/bin/initdb > /dev/null 2>&1 || apt-get install -qq --no-install-recommends postgresql
    # Unpacked, since installing it would start a service.
    (cd "$tools" && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb debian && rm prometheus_*.deb)
fi

# Stands in for the image's base, so that no image registry is needed.
if [ ! -f "$tools/base.tar" ]; then
    mmdebstrap --quiet --variant=apt --include=python3,python3-venv,ca-certificates bookworm "$tools/partial.tar"
    mv "$tools/partial.tar" "$tools/base.tar"
fi

# perf_analyzer's wheel needs a newer C library than Debian 12 has, so it runs on conda-forge's.
if [ ! -x "$tools/conda/bin/perf_analyzer" ]; then
    micromamba create --yes --quiet --prefix "$tools/libc" --channel conda-forge 'sysroot_linux-64>=2.39' libstdcxx libzlib
    .venv/bin/python -m pip install --quiet --upgrade --no-deps --platform manylinux_2_38_x86_64 \
        --target "$tools/perf" perf-analyzer==2.60.0
    libc=$tools/libc/x86_64-conda-linux-gnu/sysroot/lib64
    printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' "$libc/ld-linux-x86-64.so.2" "$libc:$tools/libc/lib" \
        "$tools/perf/perf_analyzer/bin/perf_analyzer" > "$tools/conda/bin/perf_analyzer"
    chmod +x "$tools/conda/bin/perf_analyzer"
fi

# Ray gets an environment of its own, as it does on a cluster. This also checks that the extras resolve.
[ -d "$tools/ray" ] || "${PYTHON:-python3}" -m venv "$tools/ray"
"$tools/ray/bin/python" -m pip install --quiet '.[ray,postgres]'
