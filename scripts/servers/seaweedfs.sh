# SeaweedFS, the S3 server of the tests. Before 4.18 it lets two conditional writers both win.
conda_install seaweedfs=4.18 ||
  echo "setup: SeaweedFS needs micromamba or conda; the S3 tests will use the weed on PATH, or fail" >&2
