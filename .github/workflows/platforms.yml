name: Platforms

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RUSTUP_TOOLCHAIN: "1.95"
  # A runner has 14 GB of disk.
  CARGO_PROFILE_DEV_DEBUG: "false"
  CARGO_INCREMENTAL: "0"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26, ubuntu-24.04-arm, ubuntu-24.04]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: tests/run --locked --no-fail-fast

  package:
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest glibc that MLX runs on.
          - { name: linux-x86_64, runner: ubuntu-22.04, macos: "" }
          - { name: linux-aarch64, runner: ubuntu-22.04-arm, macos: "" }
          - { name: macos-14, runner: macos-15, macos: "14.0" }
          # Only this one has the M5's matrix kernels.
          - { name: macos-26, runner: macos-26, macos: "26.2" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      MACOSX_DEPLOYMENT_TARGET: ${{ matrix.macos }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - if: runner.os == 'Linux'
        run: .ci/install patchelf=patchelf dpkg-shlibdeps=dpkg-dev
      - run: deploy/package
      - name: Run the archive without the build's own MLX
        run: |
          rm -r "${XDG_DATA_HOME:-$HOME/.local/share}/slabserve"
          tar -xf target/package/*.tar.gz -C "$RUNNER_TEMP" --strip-components 1
          "$RUNNER_TEMP"/bin/slabserve generate --prompt "Say hi" -n 16
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.name }}
          path: target/package/*
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: [test, package]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum slabserve* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes slabserve* SHA256SUMS
