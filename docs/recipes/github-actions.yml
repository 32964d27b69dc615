# Save as .github/workflows/conformance.yml, and change the lines marked CHANGE.
name: conformance

on: [push, pull_request]

permissions:
  contents: read

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      HARNESS: git+https://git.example.com/your-org/hibiki-harness.git@COMMIT # CHANGE
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - name: Install the harness
        run: pip install "hibiki-harness @ $HARNESS"
      - name: Start the server
        run: docker compose up --detach # CHANGE
      - name: Check it
        run: >-
          hibiki-harness check localhost:50053
          --proto protos/translation.proto
          --require schema.fixed-fields,ordering,pts,flush,end
          --wait 5m
          --out reports/conformance
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('reports/conformance/summary.md') != '' }}
        run: cat reports/conformance/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep junit.xml, report.html and the traces
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: conformance
          path: reports/conformance
