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
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # scripts/setup knows this release's packages.
      image: debian:12
      # The tests make namespaces, mount file systems and use userfaultfd.
      options: --privileged --init --ulimit memlock=-1
    env:
      TIME_FACTOR: 2
    steps:
      # Without git, the checkout would be an archive, and the lint needs a repository.
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates curl git zstd
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # For libfabric 2.x, Open MPI 5 and MPICH, whose tests are skipped without it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/pinion/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs
          path: build-test/logs
