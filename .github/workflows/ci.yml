name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The runner has no GPU, so the kernels are compiled and linted but not run.
  cuda:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 45
    env:
      PIP_NO_CACHE_DIR: 1
      # PyTorch's own CUDA libraries would take gigabytes of the runner's disk.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - name: Install git
        run: |
          apt-get update -qq && apt-get install -qq -y git
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - run: bash .ci/run

  # The oldest Python, no nvcc, and the installs that compile from scratch.
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: scripts/test
      - run: scripts/test-install

  # All of the Metal tests, in emulation.
  metal:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test-metal --all

  # The Metal kernels on Apple's compiler and GPU. With the native back end asked for, a failed trial is an error.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/run --device mps
        env:
          SPARSE_CONV_BACKEND: native
      - run: scripts/test-metal --all
        if: ${{ !cancelled() }}
      - run: scripts/test
        if: ${{ !cancelled() }}
