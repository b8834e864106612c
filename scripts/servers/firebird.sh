# The tests start their own server, in a scratch directory.
apt_install firebird3.0-server firebird3.0-utils
