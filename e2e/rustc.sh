#!/usr/bin/env bash
# Cargo runs this in rustc's place for the workspace's own crates, in the test bed's dev builds.
# It links the runner and the undo program statically, as a release does. `cargo rustc` could too,
# but it takes one package at a time, and so compiles their dependencies again with other features.
# A plain sh would drop cargo's variables that have a hyphen in their names.
case "${CARGO_BIN_NAME:-} $*" in
  gpuprof-runner\ *--crate-type\ bin* | gpuprof-undo\ *--crate-type\ bin*)
    exec "$@" -C target-feature=+crt-static -C panic=abort
    ;;
  # The agent starts itself for each probe, and would spend most of that time on relocations.
  gpuprof-agent\ *--crate-type\ bin*) exec "$@" -C relocation-model=static ;;
  *) exec "$@" ;;
esac
