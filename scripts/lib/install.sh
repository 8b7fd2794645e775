# shellcheck shell=bash
# Installs what the scripts need, unless it is there already. Source it from the repository's root.

tools=$PWD/target/tools

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# need_debian PACKAGE...
need_debian() {
    command -v dpkg-query >/dev/null ||
        die "this installs Debian or Ubuntu packages; elsewhere, install the likes of: $*"
    local package missing=() sudo=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    echo "Installing ${missing[*]}" >&2
    "${sudo[@]}" apt-get update -qq >&2
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# need_conda PACKAGE VERSION: installs it from conda-forge into $tools/PACKAGE.
need_conda() {
    compgen -G "$tools/$1/conda-meta/$1-$2.*.json" >/dev/null && return
    command -v micromamba >/dev/null ||
        die "$1 $2 comes from conda-forge, which needs micromamba on PATH (see mamba.readthedocs.io)"
    echo "Installing $1 $2 into $tools/$1" >&2
    rm -rf "${tools:?}/$1"
    micromamba create --yes --quiet --prefix "$tools/$1" \
        --override-channels --channel conda-forge "$1=$2" >&2
}

# need_python REQUIREMENT...: installs them from PyPI into $tools/python, and puts that on PATH.
need_python() {
    [[ -x $tools/python/bin/pip ]] || python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
    PATH=$tools/python/bin:$PATH
}
