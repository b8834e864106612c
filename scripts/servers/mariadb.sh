# The tests start their own server, in a scratch directory.
apt_install mariadb-server openssl
