# Shared by the set-up scripts. Source it; it changes nothing by itself.

cache=${PAGEWAKE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pagewake}
# The prebuilt RocksDB: the same version as the source that librocksdb-sys bundles.
rocksdb=rocksdb-11.8.1
# A Node.js that has node:sqlite.
nodejs=nodejs-22.22.3

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
apt_install() {
  local package missing=()
  if ! command -v dpkg-query >/dev/null; then
    echo "setup: not Debian or Ubuntu; make sure that these are installed: $*" >&2
    return
  fi
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "setup: installing ${missing[*]}" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

conda_command() {
  command -v micromamba || command -v mamba || command -v conda
}

# Installs conda-forge's NAME=VERSION into $cache/NAME-VERSION. Fails where there is no conda.
conda_install() {
  local prefix=$cache/${1/=/-} conda
  [ ! -e "$prefix/.complete" ] || return 0
  conda=$(conda_command) || return 1
  echo "setup: installing $1 from conda-forge" >&2
  rm -rf "$prefix"
  "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$1" >/dev/null || return 1
  touch "$prefix/.complete"
}

# Installs packages from PyPI into a virtual environment, the first argument.
pip_install() {
  local venv=$1
  shift
  [ ! -e "$venv/.complete" ] || return 0
  echo "setup: installing $* from PyPI" >&2
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install -q --disable-pip-version-check "$@"
  touch "$venv/.complete"
}

# Puts conda-forge's Node.js on PATH, unless one of version 20 or later is there with its npm.
use_node() {
  if command -v npm >/dev/null && node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)'; then
    return
  fi
  conda_install "${nodejs/-/=}" || { echo "setup: this needs Node.js 20 or later, or micromamba or conda" >&2 && return 1; }
  PATH=$cache/$nodejs/bin:$PATH
}

# Installs the tools that build the wheel into $wheel_tools.
install_wheel_tools() {
  wheel_tools=$cache/wheel-tools
  pip_install "$wheel_tools" hatchling==1.33.0
}

# Installs the tools that check and build the npm package. Call it from the repository's root.
install_node_tools() {
  use_node
  [ node/node_modules/.package-lock.json -nt node/package-lock.json ] ||
    npm ci --prefix node --ignore-scripts --no-audit --no-fund --loglevel error >&2
}

# Prints the shared libraries that these programs need and that are not part of glibc.
libraries_beyond_glibc() {
  objdump -p "$@" | awk '$1 == "NEEDED" && $2 !~ /^(ld-linux.*|lib(c|m|dl|rt|util|pthread))\.so/ { print $2 }' | sort -u
}

# Prints the oldest version of glibc that these programs run on.
glibc_needed() {
  objdump -p "$@" | grep -oP 'GLIBC_\K[0-9]+\.[0-9]+' | sort -V | tail -1
}

# Copies the licences, with those that scripts/portable has gathered in $1, into the directory $2.
copy_licences() {
  install -Dm644 -t "$2" LICENSE-*
  [ ! -d "$1/licenses" ] || cp "$1"/licenses/* "$2"
}
