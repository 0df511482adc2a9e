name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  PIP_CONSTRAINT: ${{ github.workspace }}/.ci/constraints.txt

jobs:
  make:
    name: make ${{ matrix.target }} on ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: lint, python: "3.11" }
          - { target: docs, python: "3.11" }
          - { target: test, python: "3.11" }
          - { target: test-all, python: "3.11" } # the tests on two nodes need root, and skip
          - { target: test-internals, python: "3.14" }
          - { target: test-oldest, python: "3.10" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}
