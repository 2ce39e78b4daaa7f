name: quantcheck
description: Judge a low-precision PyTorch library, and put its failures and their causes in the job summary

inputs:
  subject:
    description: The subject's file, or anything else that --subject takes
    required: true
  flags:
    description: Other flags of `quantcheck run`, as in a shell, such as `--op linear --require-device cuda`
    default: ""
  artifact:
    description: A name for the artifact that holds report.html. Each job of a matrix needs its own
    default: quantcheck

runs:
  using: composite
  steps:
    - name: Install quantcheck, keeping the job's torch
      shell: bash
      run: python -m pip install "${GITHUB_ACTION_PATH}[triton]"
    - name: Judge the subject
      shell: bash
      env:
        SUBJECT: ${{ inputs.subject }}
        FLAGS: ${{ inputs.flags }}
      run: |
        out="$RUNNER_TEMP/quantcheck" status=0
        rm -rf "$out"
        words=$(printf %s "$FLAGS" | xargs -r printf '%s\n')  # honours quotes, and expands nothing
        mapfile -t flags < <(printf %s "$words")
        quantcheck run --subject "$SUBJECT" --no-bench --out "$out" "${flags[@]}" || status=$?
        if [ -f "$out/run.json" ]; then
          quantcheck export "$out" --format markdown >> "$GITHUB_STEP_SUMMARY"
        fi
        exit $status
    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/quantcheck/report.html
        if-no-files-found: ignore
