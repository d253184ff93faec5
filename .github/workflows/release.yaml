# A tag such as v0.1.0 becomes a release with wheels, sdists, images and the chart. Run by hand, it only builds.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  checks:
    uses: ./.github/workflows/checks.yaml

  portable:
    name: sdist, SDK and chart
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - name: Check that the tag is the version of the package, the SDK and the chart
        if: github.ref_type == 'tag'
        run: |
          version="${GITHUB_REF_NAME#v}"
          grep --fixed-strings --line-regexp "version = \"$version\"" pyproject.toml
          grep --fixed-strings --line-regexp "version = \"$version\"" clients/python/pyproject.toml
          grep --fixed-strings --line-regexp "appVersion: $version" deploy/helm/Chart.yaml
      - run: pipx run build --sdist --outdir dist .
      - run: pipx run build --outdir dist clients/python
      - run: helm package deploy/helm --destination dist
      - uses: actions/upload-artifact@v5
        with: {name: portable, path: dist, if-no-files-found: error}

  native:
    name: wheel and image for ${{ matrix.arch }}
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - name: Build the wheel, which serves every Python
        run: pipx run cibuildwheel==4.4.0 --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_*
          CIBW_ARCHS: auto64
          CIBW_TEST_COMMAND: lowbit example int4-linear -o example.lowbit
      - run: docker build --file docker/Dockerfile --tag "lowbit:$ARCH" .
      - name: Serve a model from the image
        run: |
          mkdir -m 777 models
          docker run --rm --volume "$PWD/models:/models" "lowbit:$ARCH" example int4-linear -o /models/example.lowbit
          docker run --detach --name lowbit --read-only --volume "$PWD/models:/models:ro" --publish 127.0.0.1:8000:8000 "lowbit:$ARCH"
          curl --fail --retry 60 --retry-delay 1 --retry-all-errors localhost:8000/v2/models/example/ready
          docker stop lowbit
          test "$(docker wait lowbit)" = 0
      - run: docker save "lowbit:$ARCH" | gzip > "dist/lowbit-image-$ARCH.tar.gz"
      - uses: actions/upload-artifact@v5
        with: {name: "${{ matrix.arch }}", path: dist, if-no-files-found: error}

  publish:
    if: github.ref_type == 'tag'
    needs: [checks, portable, native]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/download-artifact@v6
        with: {path: dist, merge-multiple: true}
      - name: Push the image, under the repository's name
        if: vars.IMAGE_REGISTRY != ''
        env:
          REGISTRY: ${{ vars.IMAGE_REGISTRY }}
          LOGIN: ${{ vars.IMAGE_REGISTRY_USER || github.actor }}
          TOKEN: ${{ secrets.IMAGE_REGISTRY_TOKEN || github.token }}
        run: |
          image="$REGISTRY/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker login "$REGISTRY" --username "$LOGIN" --password-stdin <<< "$TOKEN"
          for arch in amd64 arm64; do
            docker load --input "dist/lowbit-image-$arch.tar.gz"
            docker tag "lowbit:$arch" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- *) > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" dist/* SHA256SUMS --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
