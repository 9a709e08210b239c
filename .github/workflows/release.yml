# For a tag such as v1.0.0, drafts a release with the archives and wheels, and publishes the image.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    # The archive for Arm has never been built, so a release does not wait for it.
    continue-on-error: ${{ endsWith(matrix.system, '-arm') }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -qxF "#define QUERN_VERSION \"${GITHUB_REF_NAME#v}\"" include/quern.h
      - uses: mamba-org/setup-micromamba@v2
      - run: make dist
      - name: Answer a prompt on glibc 2.28, with no compiler
        run: >
          docker run --rm -v "$PWD:/source:ro" almalinux:8
          sh -c '/source/packaging/dist/try.sh /source/build/dist/quern-*.tar.gz'
      - name: Answer a prompt from the wheel and from the image
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install build/dist/libquern-*.whl
          "$RUNNER_TEMP/venv/bin/python" -c 'import libquern
          model = libquern.Model("smollm2:135m")
          assert "Paris" in model.generate("The capital of France is", temperature=0, max_tokens=4).wait().text'
          docker build -f packaging/Containerfile -t quern build/dist
          docker run --rm quern run smollm2:135m Hello --max-tokens 20
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          if-no-files-found: error
          path: |
            build/dist/quern-*.tar.gz
            build/dist/libquern-*.whl

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: release
          merge-multiple: true
      - name: Draft the release
        working-directory: release
        run: |
          sha256sum quern-* libquern-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --notes-file ../CHANGELOG.md ./*
      - name: Publish the image for x86-64
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          mkdir context
          cp release/quern-*-x86_64.tar.gz context
          docker build -f packaging/Containerfile -t "$image" context
          docker login ghcr.io -u "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker push "$image"
