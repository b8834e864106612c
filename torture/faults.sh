# Run by scripts/test-planted-faults, in a tree with faults.patch applied.
patched_cargo build --bin torture
expect_caught ENDLESS_LEASE "stale read" target/debug/torture directed deposed-primary
expect_caught UNKNOWN_AS_FAILED "duplicate" target/debug/torture directed late-commits
expect_caught SILENCE_AS_SUCCESS "lost append" target/debug/torture directed lost-requests
# Here NATS does the damage, and the run has to show that.
expect_caught REFUSED_MESSAGE "NATS damaged the log" target/debug/torture directed upgrade
