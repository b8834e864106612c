# Run by scripts/test-planted-faults, in a tree with faults.patch applied.
patched_cargo test --test calls --test consumer --no-run

# Usage: call_faults TEST CASES
call_faults() { PAGEWAKE_CALL_FAULTS=$2 patched_cargo test --test calls -- "$1"; }

expect_caught ERROR_AS_NO_PINS 'the branch: the snapshot file' \
  call_faults requests_to_s3 'Refuse, Sweep, "list pins"'
expect_caught LOST_ANSWER_AS_REFUSAL 'is there 2 times' \
  call_faults requests_to_s3 'LoseAnswer, Commit, "put log"'
expect_caught RESEND_WITHOUT_FENCE 'Damaged' \
  call_faults requests_to_nats 'LoseAnswer, Commit, "publish log"'
expect_caught OUTPUT_BEFORE_COMMIT 'published before its commit' \
  patched_cargo test --test consumer -- nothing_is_published_until_the_log_has_its_commit
