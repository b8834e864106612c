# Shared by the set-up scripts. Source it; it changes nothing by itself.

cache=${PAGEWAKE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pagewake}
# The prebuilt RocksDB: the same version as the source that librocksdb-sys bundles.
rocksdb=rocksdb-11.8.1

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
