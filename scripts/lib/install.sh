# shellcheck shell=bash
# Installs what the scripts need, unless it is there already. Source it from the repository's root.

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Outside the repository, which the tests' unprivileged user may be unable to enter.
tools=/var/tmp/softverbs-tools-$EUID
umask 022
mkdir -p "$tools"
[[ -O $tools && ! -L $tools ]] || die "$tools belongs to another user"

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

# need_debian_unpacked PACKAGE: only unpacks it into $tools/PACKAGE, for one that would start a daemon.
need_debian_unpacked() {
    [[ ! -d $tools/$1 ]] || return 0
    local draft=$tools/$1.draft sudo=()
    ((EUID == 0)) || sudo=(sudo)
    echo "Unpacking $1 into $tools/$1" >&2
    rm -rf "$draft"
    mkdir "$draft"
    "${sudo[@]}" apt-get update -qq >&2
    (cd "$draft" && apt-get download -qq "$1" >&2 && dpkg-deb --extract ./*.deb . && rm ./*.deb)
    mv "$draft" "$tools/$1"
}

# need_conda PACKAGE=VERSION...: installs them from conda-forge into $tools/PACKAGE, after the first.
need_conda() {
    local prefix=$tools/${1%=*}
    [[ $(cat "$prefix/installed" 2>/dev/null) != "$*" ]] || return 0
    command -v micromamba >/dev/null ||
        die "$1 comes from conda-forge, which needs micromamba on PATH (see mamba.readthedocs.io)"
    echo "Installing $* into $prefix" >&2
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" \
        --override-channels --channel conda-forge "$@" >&2
    echo "$*" >"$prefix/installed"
}

# need_python REQUIREMENT...: installs them from PyPI into $tools/python, and puts that on PATH.
need_python() {
    [[ -x $tools/python/bin/pip ]] || /usr/bin/python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
    PATH=$tools/python/bin:$PATH
}
