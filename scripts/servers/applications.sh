# The frameworks that the wheel and the npm package are tested with.
apt_install procps
install_wheel_tools

# Each test installs these into a virtual environment of its own.
frameworks=$cache/python-frameworks
if [ ! -e "$frameworks/.complete" ]; then
  echo "setup: downloading Django, gunicorn and SQLAlchemy from PyPI" >&2
  "$wheel_tools/bin/pip" download -q --disable-pip-version-check -d "$frameworks" \
    django==5.2.20 gunicorn==27.0.1 sqlalchemy==2.1.10
  touch "$frameworks/.complete"
fi

conda_install "${nodejs/-/=}" ||
  echo "setup: node:sqlite needs micromamba or conda; its tests will use the node on PATH, or fail" >&2

# The addon fits only the Node.js that built it, so that one is linked beside it.
addon=$cache/better-sqlite3
if ! use_node; then
  echo "setup: the tests of the npm package will fail" >&2
elif [ ! -e "$addon/bin/node" ]; then
  echo "setup: building better-sqlite3" >&2
  rm -rf "$addon" && mkdir -p "$addon/bin"
  # Without optimization it compiles several times as fast.
  CFLAGS=-O0 CXXFLAGS=-O0 npm_config_build_from_source=true \
    npm install --prefix "$addon" --no-audit --no-fund --loglevel error better-sqlite3@12.11.1 >/dev/null
  ln -s "$(command -v npm)" "$(node -p process.execPath)" "$addon/bin"
fi
