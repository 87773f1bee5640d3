# Builds the wheels for a tag, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        cuda: [12, 13]
        runner: [ubuntu-24.04, ubuntu-24.04-arm]  # GH200 and GB200 have Arm hosts.
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel WHEEL_CUDA=${{ matrix.cuda }}
      - run: .ci/installs dist/*-abi3-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: cuda${{ matrix.cuda }}-${{ runner.arch }}
          path: dist/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
