# The tests start their own key distribution center, in a scratch directory.
apt_install krb5-kdc krb5-admin-server
