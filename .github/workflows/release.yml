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
          # The oldest images, since a binary runs only on a C library as new as its builder's.
          - { os: ubuntu-22.04, name: linux-x86_64 }
          - { os: ubuntu-22.04-arm, name: linux-aarch64 }
          - { os: macos-latest, name: macos-aarch64 }
          - { os: windows-latest, name: windows-x86_64, suffix: .exe }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.symlinks true
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Build the binary
        run: |
          cargo build --profile dist --locked
          mkdir -p dist bundle
          cp "target/dist/tensorferry${{ matrix.suffix }}" README.md LICENSE-* bundle
          tar -czf "dist/tensorferry-${{ matrix.name }}.tar.gz" -C bundle .
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: "1.95"
          manylinux: "2_28"
          args: --profile dist --manifest-path bindings/python/Cargo.toml --out wheels
      - name: Check that both write the same file
        run: |
          python -m pip install wheels/*.whl
          python -m tensorferry convert samples/tiny-llama wheel.gguf --dtype q8_0
          bundle/tensorferry convert samples/tiny-llama binary.gguf --dtype q8_0
          cmp wheel.gguf binary.gguf
          cp wheels/*.whl dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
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
