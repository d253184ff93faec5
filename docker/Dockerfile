# From the repository's root:  docker build -f docker/Dockerfile -t lowbit .

# Any image with apt, and with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev make
RUN python3 -m venv /opt/lowbit
COPY LICENSE README.md pyproject.toml /source/
COPY service /source/service
# Behind a proxy that re-signs TLS, add  --secret id=ca-bundle,src=FILE
RUN --mount=type=secret,id=ca-bundle \
    if [ -s /run/secrets/ca-bundle ]; then export PIP_CERT=/run/secrets/ca-bundle; fi \
    && /opt/lowbit/bin/pip install --no-cache-dir '/source[grpc,postgres,tracing]'

FROM ${BASE}
LABEL org.opencontainers.image.title=lowbit \
      org.opencontainers.image.licenses=Apache-2.0
# Group 0 may write too, for platforms that choose the user id themselves.
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home --shell /usr/sbin/nologin lowbit \
    && install -d -o 10001 -g 0 -m 775 /data \
    && install -d /models
COPY --from=build /opt/lowbit /opt/lowbit
COPY --chmod=644 docker/healthcheck.py /opt/lowbit/healthcheck.py
ENV PATH=/opt/lowbit/bin:$PATH \
    HF_HOME=/data/huggingface \
    LOWBIT_HOST=:: \
    LOWBIT_GRPC_PORT=8001 \
    LOWBIT_PATHS=/models \
    LOWBIT_DATA_DIR=/data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=300s CMD ["python", "-I", "-S", "/opt/lowbit/healthcheck.py"]
ENTRYPOINT ["lowbit"]
CMD ["serve"]
