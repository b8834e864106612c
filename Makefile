# Each target installs what it lacks.
.PHONY: build demo test lint bench setup servers

build: setup
	cargo build --release --locked -p pagewake-cli

demo: setup
	cargo build --locked -p pagewake-cli
	scripts/demo target/debug/pagewake

test: setup servers
	cargo test --locked --workspace
	scripts/cargo-without-batch-atomic test --locked --workspace --test store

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
