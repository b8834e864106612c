# Each target installs what it lacks.
.PHONY: build demo failover-demo consumer-demo test lint check-install outage consumer-faults call-faults planted-faults torture simulate fuzz bench portable dist wheel npm setup servers

build: setup
	cargo build --release --locked -p pagewake-cli -p pagewake-ext

demo: setup
	cargo build --locked -p pagewake-cli -p pagewake-ext
	scripts/demo target/debug/pagewake

failover-demo: setup servers
	cargo build --locked -p pagewake-cli -p pagewake-ext
	scripts/failover-demo target/debug/pagewake

consumer-demo: setup servers
	cargo build --locked --workspace --bin pagewake --example totals
	scripts/consumer-demo target/debug/pagewake target/debug/examples/totals

# Two tests spend minutes waiting for their S3 server, and get threads of their own.
test: setup servers
	RUST_TEST_THREADS=$$(($$(nproc) + 2)) cargo test --locked --workspace
	scripts/test-planted-faults simulator
	scripts/test-newest-nats
	scripts/cargo-without-batch-atomic test --locked --workspace --test store
	cargo build --locked --workspace --all-targets --features libfuzzer

lint: setup servers
	cargo fmt --all --check
	python3 scripts/check-layers.py
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	scripts/lint-python
	scripts/lint-node

check-install: setup
	scripts/check-install

# Stops every NATS server for SECONDS under a Python program and a polling job.
outage: setup servers
	PAGEWAKE_OUTAGE_SECONDS=$(or $(SECONDS),300) cargo test --locked --workspace --test system -- \
		--nocapture outlast_a_stop_of_all_servers

# Three nodes of a consumer total a million messages while they are killed 50 times.
consumer-faults: setup servers
	cargo test --locked --workspace --test consumer -- --ignored a_million_messages

# Shows that each checker catches the bugs planted for it. `make test` does so for the simulator alone.
planted-faults: setup servers
	scripts/test-planted-faults

# Fails, delays, repeats or cuts off each call to a backend in turn. `make test` runs a sample.
call-faults: setup servers
	PAGEWAKE_CALL_FAULTS=all cargo test --locked --workspace --test calls -- --nocapture --test-threads 1

# Applies FAULTS real faults to CLUSTERS clusters at a time, and writes target/torture/report.html.
# SEED is the first round's, and BACKENDS picks servers.
torture: setup servers
	cargo build --locked --workspace --bin torture
	target/debug/torture random $(if $(FAULTS),--faults $(FAULTS)) \
		$(if $(SEED),--seed $(SEED)) $(if $(CLUSTERS),--clusters $(CLUSTERS)) $(if $(BACKENDS),--backends $(BACKENDS))

# CYCLES is how many crash-and-recover cycles each of the two simulations runs, and SEED the first
# seed. CLUSTER_CYCLES sets the cluster's alone.
SIMULATE = cargo run --release --locked -p pagewake-simulator -- --seed $(or $(SEED),0) --seeds 1000000
simulate: setup
	$(SIMULATE) --cycles $(or $(CYCLES),10000)
	$(SIMULATE) --cycles $(or $(CLUSTER_CYCLES),$(CYCLES),10000) --cluster

# SECONDS is the time for each target, and TARGETS picks some.
fuzz: setup
	scripts/fuzz $(or $(SECONDS),60) $(TARGETS)

# GROUPS picks benchmarks (`all` adds the long ones), SCALE multiplies their size, and JSON and
# CHART name files for the ratios.
bench: setup servers
	scripts/bench $(GROUPS) $(if $(JSON),--json $(abspath $(JSON))) \
		$(if $(CHART),--chart $(abspath $(CHART))) $(if $(SCALE),--scale $(SCALE))

# The command and the extension, linked so that they need only glibc. The next three targets pack them.
portable: setup
	scripts/portable target/portable

dist: portable
	scripts/dist target/portable $(or $(DIST),dist)

wheel: portable
	scripts/wheel target/portable target/wheels

npm: portable
	scripts/npm target/portable target/npm

setup:
	@scripts/setup

servers:
	@scripts/setup-servers
