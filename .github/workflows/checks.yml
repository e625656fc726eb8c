name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nox:
    name: ${{ matrix.sessions }} (${{ matrix.os }}, Python ${{ matrix.python }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11", sessions: oldest }
          - { os: ubuntu-24.04, python: "3.13", sessions: lint tests docs recipes }
          - { os: ubuntu-24.04, python: "3.13", sessions: slow }
          # The emulator and XLA's CUDA compiler exist only for Linux.
          - { os: ubuntu-24.04, python: "3.13", sessions: cpp neon sanitizers install cuda_compile }
          - { os: macos-15, python: "3.13", sessions: tests cpp install }
          - { os: macos-15, python: "3.13", sessions: slow }
    env:
      JAXSPARSE_REQUIRE_KERNELS: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the Arm compiler and emulator
        if: contains(matrix.sessions, 'neon')
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends g++-aarch64-linux-gnu qemu-user
      - run: python -m pip install "nox[uv]"
      - run: nox --sessions ${{ matrix.sessions }}

  actionlint:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: docker://rhysd/actionlint:1.7.12
