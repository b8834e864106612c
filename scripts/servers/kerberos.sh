# The tests start their own key distribution center, in a scratch directory.
# strace shows that no ticket or key is written to a file.
apt_install krb5-kdc krb5-admin-server strace
