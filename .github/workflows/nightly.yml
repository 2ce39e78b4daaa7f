# Needs a self-hosted runner for each generation below, labelled with its name, whose python3 has
# that GPU's torch. Pages must be set to deploy from Actions. History is kept on the branch `nightly`.
# For your own library, copy this file and change the three variables and the generations.
name: Nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

env:
  QUANTCHECK: . # for pip: this checkout, a wheel, or git+URL
  LIBRARY: torchao # for pip too, such as `.`. Its dependencies are not installed
  SUBJECTS: "" # such as `--subject mylib_subject.py`

jobs:
  gpu:
    name: ${{ matrix.generation }}
    strategy:
      fail-fast: false
      matrix:
        generation: [sm89, sm90, sm100, gfx942] # or cpu, which GitHub hosts
    runs-on: ${{ matrix.generation == 'cpu' && 'ubuntu-latest' || matrix.generation }}
    timeout-minutes: 960
    env:
      GENERATION: ${{ matrix.generation }}
    steps:
      - uses: actions/checkout@v7
      - name: Install, keeping the runner's torch
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          # Not --system-site-packages, which misses the packages of a python3 that is itself in a venv.
          packages=$("$RUNNER_TEMP/venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
          python3 -c 'import sys; print(*(f"import site; site.addsitedir({p!r})" for p in sys.path if p), sep="\n")' > "$packages/runner.pth"
          "$RUNNER_TEMP/venv/bin/pip" install "$QUANTCHECK"
          "$RUNNER_TEMP/venv/bin/pip" install --no-deps "$LIBRARY"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      # Each step's limit leaves time to upload a run that is unfinished.
      - run: quantcheck run ${{ env.SUBJECTS }} --tier full --require-device "$GENERATION" --out "$RUNNER_TEMP/runs/$GENERATION/matrix"
        timeout-minutes: 780
      - if: ${{ !cancelled() }}
        run: quantcheck bench ${{ env.SUBJECTS }} --require-device "$GENERATION" --out "$RUNNER_TEMP/runs/$GENERATION/bench"
        timeout-minutes: 120
      - if: ${{ !cancelled() }}
        run: quantcheck export "$RUNNER_TEMP/runs" --format markdown >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: run-${{ matrix.generation }}
          overwrite: true
          path: |
            ${{ runner.temp }}/runs/**/run.json
            ${{ runner.temp }}/runs/**/cells.jsonl

  publish:
    needs: gpu
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    env:
      TONIGHT: history/${{ github.run_number }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install what a report needs, which is not torch
        run: pip install --no-deps "$QUANTCHECK" && pip install click filelock jinja2 matplotlib msgspec packaging pandas
      - name: Check the history out
        run: |
          if git ls-remote --exit-code --heads origin nightly; then
            git fetch --depth 1 origin nightly
            git worktree add -B nightly history FETCH_HEAD
          else
            git worktree add --orphan -b nightly history
          fi
      - uses: actions/download-artifact@v8
        with:
          pattern: run-*
          merge-multiple: true
          path: ${{ env.TONIGHT }}
      # Older nights stay where they date an old regression, or an acceptance.
      - name: Keep the last 60 nights, the first, every tenth, and those that an entry names
        working-directory: history
        run: |
          grep -rhoP '"date": \K"[\d-]{10}' --include=run.json "$GITHUB_RUN_NUMBER" \
            | sed 's/^/"started": /' > "$RUNNER_TEMP/named" || true
          for night in $(printf '%s\n' */ | sort -V | head -n -60 | sed '1d; /0\/$/d'); do
            grep -rqFf "$RUNNER_TEMP/named" --include=run.json "$night" || rm -r "$night"
          done
          git add --all
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --allow-empty --message "Add the runs of $GITHUB_SHA"
          git push origin nightly
      - run: quantcheck report history --out site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - id: pages
        uses: actions/deploy-pages@v5
      - run: quantcheck export history --format markdown >> "$GITHUB_STEP_SUMMARY"
      - name: Fail on a regression
        run: quantcheck compare history "$TONIGHT"
