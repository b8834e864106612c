# Run by scripts/test-planted-faults, in a tree with faults.patch applied.
patched_cargo build --bin torture
expect_caught ENDLESS_LEASE "stale read" target/debug/torture directed deposed-primary
expect_caught UNKNOWN_AS_FAILED "duplicate" target/debug/torture directed lost-answers
expect_caught SILENCE_AS_SUCCESS "lost append" target/debug/torture directed lost-requests
