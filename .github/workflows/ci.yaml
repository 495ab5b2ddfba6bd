name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    # Not in a container: on cgroup v2 the test node needs the host's systemd to delegate controllers.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
          # The build runs as root, and so does not use the runner's Go cache.
          cache: false
      # Helm, the current Docker client and glibc 2.34 come from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Lint and test
        # git refuses to let root read a checkout of another user unless it is marked as safe.
        run: |
          sudo --set-home git config --global --add safe.directory "$GITHUB_WORKSPACE"
          sudo --set-home env "PATH=$PATH" .ci/run
