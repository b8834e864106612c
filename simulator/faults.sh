# Run by scripts/test-planted-faults, in a tree with faults.patch applied.
patched_cargo test --test planted
