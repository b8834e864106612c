# No Kafka broker installs from Debian or conda-forge, so the tests use the mock that is part of
# librdkafka. Their librdkafka is older than the crate accepts, so Cargo builds it, against these.
apt_install libssl-dev zlib1g-dev
