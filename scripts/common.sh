# Sourced by the other scripts. Moves to the repository's root and names the folder that `setup` fills.
# cmake/toolchain/paths.cmake finds the same folder.
set -euo pipefail
deps=${SHEAF_DEPS:-${XDG_CACHE_HOME:-$HOME/.cache}/sheaf}
[[ $deps == /* ]] || deps=$PWD/$deps
export SHEAF_DEPS=$deps
cd "$(dirname "${BASH_SOURCE[0]}")/.."
cores=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

is_debian_12() {
  [[ -r /etc/os-release && $(uname -m) == x86_64 ]] &&
    (source /etc/os-release && [[ ${ID:-} == debian && ${VERSION_ID:-} == 12 ]])
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

update_package_lists() {
  as_root apt-get update -qq || echo "Some of apt's sources did not answer; trying the others" >&2
}

# Installs those of the named Debian packages that the system lacks.
install_packages() {
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  update_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# python_environment FOLDER REQUIREMENT...
python_environment() {
  install_packages python3-venv ca-certificates
  /usr/bin/python3 -m venv "$1"
  "$1/bin/python" -m pip install -q "${@:2}"
}

# provide NAME VERSION: has `make_NAME FOLDER` fill $deps/NAME, unless this version is there already.
# The stamp is written last, so an interrupted run starts that folder again.
provide() {
  local folder=$deps/$1
  mkdir -p "$deps"
  exec 7>"$deps/.lock"
  flock 7
  if [[ $(cat "$folder/.version" 2>/dev/null) != "$2" ]]; then
    echo "Setting up $folder"
    rm -rf "$folder"
    mkdir "$folder"
    "make_${1//-/_}" "$folder"
    echo "$2" >"$folder/.version"
  fi
  exec 7>&-
}
