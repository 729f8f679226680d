name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10" }
          - { os: ubuntu-24.04-arm, python: "3.13" }
          # Each release of macOS has another version of Metal's language.
          - { os: macos-14, python: "3.11" }
          - { os: macos-15, python: "3.12" }
          - { os: macos-26, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ runner.os }}
      - run: scripts/test -q
      - name: Check the Metal kernels, and time them
        if: ${{ runner.os == 'macOS' && !cancelled() }}
        run: |
          .venv/bin/mlx-mlm doctor --json >doctor.json
          .venv/bin/python - <<'PYTHON'
          import json

          ops = json.load(open("doctor.json"))["ops"]
          failed = {name: op["reason"] for name, op in ops.items() if "failed" in op["reason"]}
          assert not failed, failed
          assert "self-check passed" in ops["masked_loss"]["reason"], ops["masked_loss"]
          PYTHON
          .venv/bin/mlx-mlm doctor --benchmark
      - name: Export real models to Core ML, and check them in it
        if: ${{ runner.os == 'macOS' && !cancelled() }}
        run: |
          for model in sentence-transformers/all-MiniLM-L6-v2 answerdotai/ModernBERT-base; do
            .venv/bin/mlx-mlm export "$model" "$RUNNER_TEMP/${model##*/}" --to coreml --json | tee export.json
            .venv/bin/python -c 'import json; assert json.load(open("export.json"))["checked"]'
          done

  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
