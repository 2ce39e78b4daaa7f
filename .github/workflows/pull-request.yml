name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    name: ${{ matrix.job }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        job: [tests, slow tests, quick tier]
    env:
      CHROMIUM: google-chrome
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      - if: matrix.job == 'tests'
        run: .ci/run
      - if: matrix.job == 'slow tests'
        run: ./nox -s slow_tests
      - if: matrix.job == 'quick tier'
        run: ./nox -s gpu_matrix -- --no-bench --out "$RUNNER_TEMP/run"
      - if: matrix.job == 'quick tier' && !cancelled()
        run: .nox/quantcheck/bin/python -m quantcheck export "$RUNNER_TEMP/run" --format markdown >> "$GITHUB_STEP_SUMMARY"
      - if: matrix.job == 'quick tier' && !cancelled()
        uses: actions/upload-artifact@v7
        with:
          name: quick-tier
          path: ${{ runner.temp }}/run
