# NOT YET RUN: only its Linux steps have been tried, by hand.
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
        include:
          - { name: linux, runner: ubuntu-22.04, gpu: none }
          - { name: macos, runner: macos-15, gpu: none }
          - { name: cuda, runner: ubuntu-22.04, gpu: cuda, container: "nvidia/cuda:12.8.1-devel-ubuntu22.04" }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 240
    env:
      PYROSOME_GPU: ${{ matrix.gpu }}
      PYROSOME_COMMIT: ${{ github.sha }}
      CMAKE_CUDA_ARCHITECTURES: 75;80;86;89;90;120
    steps:
      - if: matrix.container
        run: apt-get update && apt-get install -y curl git perl
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      - run: scripts/release dist
      - if: matrix.gpu == 'none'
        # Without flags the wheel would be for the builder's own CPU.
        run: RUSTFLAGS=' ' pipx run maturin build --release --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
