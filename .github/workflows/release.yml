# NOT YET RUN.
name: Release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  archive:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux, runner: ubuntu-22.04, gpu: "cuda,vulkan", container: "nvidia/cuda:12.8.1-devel-ubuntu22.04" }
          - { name: macos, runner: macos-15, gpu: metal }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 300
    env:
      PYROSOME_GPU: ${{ matrix.gpu }}
      PYROSOME_COMMIT: ${{ github.sha }}
      CMAKE_CUDA_ARCHITECTURES: 75;80;86;89;90;120
    steps:
      - if: matrix.container
        run: apt-get update && apt-get install -y bzip2 curl git perl
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      # ggml needs newer Vulkan tools than this Ubuntu has.
      - if: matrix.container
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: vulkan
          create-args: shaderc libvulkan-headers libvulkan-loader spirv-headers
      - run: VULKAN_SDK=$MAMBA_ROOT_PREFIX/envs/vulkan scripts/release dist
      - uses: actions/upload-artifact@v4
        with:
          name: archive-${{ matrix.name }}
          path: dist

  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-22.04, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      # Without flags the wheel would be for the builder's own CPU.
      - run: RUSTFLAGS=' ' pipx run maturin build --release --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: [archive, wheel]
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
