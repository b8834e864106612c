# Each target installs what it lacks.
.PHONY: build demo test lint bench setup servers

# Builds SQLite as dependent crates get it. The changed profile gives that build its own place in
# the cache, beside the usual one.
without_batch_atomic = LIBSQLITE3_FLAGS=-USQLITE_ENABLE_BATCH_ATOMIC_WRITE cargo \
	--config profile.$(1).package.libsqlite3-sys.codegen-units=15

build: setup
	cargo build --release --locked -p pagewake-cli

demo: setup
	cargo build --locked -p pagewake-cli
	scripts/demo target/debug/pagewake

test: setup servers
	cargo test --locked --workspace
	$(call without_batch_atomic,dev) test --locked --workspace --test store

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

# GROUPS picks benchmarks (`all` adds the long ones), and JSON names a file for the ratios.
bench: setup servers
	scripts/bench $(GROUPS) $(if $(JSON),--json $(abspath $(JSON)))

setup:
	@scripts/setup

servers:
	@scripts/setup-servers
