# Copy to .github/workflows/. docs/gate.md explains the gate.
# It expects suite.yaml, models.yaml and the system prompt under prompts/, and a repository
# variable ATTNPROBE_SOURCE that says where pip finds attnprobe: git+https://…@COMMIT.
name: Rule adherence

on:
  pull_request:
    paths: &watched [prompts/**, suite.yaml, models.yaml]
  push:
    branches: [main]
    paths: *watched
  schedule:
    - cron: "17 5 * * 1" # a served name can get new weights with no change here
  workflow_dispatch:
    inputs:
      new_baseline:
        description: Accept this run as the baseline
        type: boolean

permissions:
  contents: read
  actions: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      MODEL: production # its name in models.yaml
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          SOURCE: ${{ vars.ATTNPROBE_SOURCE }}
        run: pip install "$SOURCE"

      - name: Sweep
        env:
          MY_KEY: ${{ secrets.MODEL_API_KEY }} # the entry's api_key_env
        # Exit 3 means that some trials have no verdict. The gate decides whether they matter.
        run: attnprobe run suite.yaml -m "$MODEL" --out results/new || [ $? -eq 3 ]

      # The baseline moves only when someone accepts a run, so small losses cannot add up unseen.
      - name: Fetch the baseline
        if: ${{ !inputs.new_baseline }}
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          newest='first(.artifacts[] | select(.expired == false and .workflow_run.head_branch == "main"
            and .workflow_run.head_repository_id == .workflow_run.repository_id) | .workflow_run.id)'
          id=$(gh api "repos/$GITHUB_REPOSITORY/actions/artifacts?name=baseline" --jq "$newest")
          if [ -n "$id" ]; then
            gh run download "$id" --name baseline --dir results/baseline
          else
            echo "::warning::There is no baseline, or it has expired. Start this workflow by hand to make one."
          fi

      - name: Gate
        env:
          ATTNPROBE_WEBHOOK: ${{ secrets.SLACK_WEBHOOK }} # optional
        run: |
          options=(--max-dilution 0.15 --max-cell 0.5 --min-adherence 0.8)
          if [ -d results/baseline ]; then options+=(--baseline results/baseline); fi
          attnprobe gate results/new "${options[@]}" --junit results/new/gate.xml --markdown "$GITHUB_STEP_SUMMARY"

      - name: Keep the run and its report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: ${{ inputs.new_baseline && 'baseline' || 'run' }}
          path: results/new
