#!/bin/sh
# Installs the missing system packages of the groups named; packages.txt lists them. The groups
# after --optional are left out where they cannot be had.
set -eu
table=$(dirname "$0")/packages.txt

needed= optional= past_flag=
for word; do
    if [ "$word" = --optional ]; then
        past_flag=yes
        continue
    fi
    grep -q "^$word " "$table" ||
        { echo "$0: $table has no group '$word'" >&2; exit 2; }
    if [ -n "$past_flag" ]; then optional="$optional $word"; else needed="$needed $word"; fi
done

# packages SYSTEM GROUPS. This does without awk, which a bare Fedora lacks.
packages() {
    while read -r group debian homebrew fedora arch; do
        case $1 in
        debian) name=$debian ;;
        homebrew) name=$homebrew ;;
        fedora) name=$fedora ;;
        arch) name=$arch ;;
        esac
        case "$2 " in *" ${group:-#} "*) [ "${name:--}" = - ] || echo "$name" ;; esac
    done <"$table"
}

# Sets `as_root` to what goes before a command that needs root, and fails if nothing will do.
may_install() {
    as_root=
    [ "$(id -u)" != 0 ] || return 0
    as_root=sudo
    command -v sudo >/dev/null && sudo true
}

# give_up PREPARATION COMMAND: says how to install `missing` and `extra`, and fails unless all that
# is missing is optional.
give_up() {
    command=$2
    for package in $missing $extra; do
        case $package in *"("*) package="'$package'" ;; esac
        command="$command $package"
    done
    if [ -z "$missing" ]; then
        printf 'Going on without%s. To have it, run this as root:\n  %s\n' "$optional" "$command" >&2
        return 0
    fi
    printf 'Run this as root, then try again:\n  %s\n' "$1$command" >&2
    return 1
}

# debian_lacks GROUPS [TEST]: those of their packages that are not installed, and pass the test.
debian_lacks() {
    for package in $(packages debian "$1"); do
        dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            if ${2:-true} "$package" >/dev/null 2>&1; then printf ' %s' "$package"; fi
    done
}

with_apt() {
    missing=$(debian_lacks "$needed")
    extra=$(debian_lacks "$optional" 'apt-cache show')
    [ -n "$missing$extra" ] || return 0

    install="apt-get install -y --no-install-recommends"
    if may_install; then
        # One broken source in the user's list should not stop the install.
        $as_root apt-get update -qq || true
        extra=$(debian_lacks "$optional" 'apt-cache show')
        echo "Installing$missing$extra" >&2
        $as_root env DEBIAN_FRONTEND=noninteractive $install $missing $extra -qq >/dev/null &&
            return 0
    fi
    give_up 'apt-get update && ' "$install"
}

# lacks SYSTEM GROUPS QUERY: those of their packages for which the query fails.
lacks() {
    for package in $(packages "$1" "$2"); do
        $3 "$package" >/dev/null 2>&1 || printf ' %s' "$package"
    done
}

# with_manager SYSTEM QUERY INSTALL ADVICE, where ADVICE is the command for the user to run.
with_manager() {
    missing=$(lacks "$1" "$needed" "$2")
    extra=$(lacks "$1" "$optional" "$2")
    [ -n "$missing$extra" ] || return 0
    if may_install; then
        echo "Installing$missing$extra" >&2
        if [ -z "$missing" ] || $as_root $3 $missing >&2; then
            missing=
            if [ -z "$extra" ] || $as_root $3 $extra >&2; then return 0; fi
        fi
    fi
    give_up '' "$4"
}

homebrew_install() {
    installed=$(brew list --formula -1)
    missing=
    for package in $(packages homebrew "$1"); do
        echo "$installed" | grep -qxF "$package" || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    echo "Installing$missing" >&2
    brew install --quiet $missing
}

if [ "$(uname -s)" = Darwin ]; then
    if ! command -v brew >/dev/null; then
        echo "Install Homebrew (https://brew.sh), then try again. The build needs:" \
            $(packages homebrew "$needed") >&2
        exit 1
    fi
    homebrew_install "$needed"
    homebrew_install "$optional" || echo "Going on without$optional" >&2
elif command -v apt-get >/dev/null; then
    with_apt
elif command -v dnf >/dev/null; then
    with_manager fedora 'rpm -q --whatprovides' \
        'dnf install -qy --setopt=install_weak_deps=False' 'dnf install'
elif command -v pacman >/dev/null; then
    # New lists of packages go with an upgrade of the whole system, which is the user's to decide.
    with_manager arch 'pacman -T' 'pacman -S --needed --noconfirm' 'pacman -Syu --needed'
else
    # CMake will name whatever is missing.
    echo "There is no apt-get, dnf or pacman here. The build needs this system's packages for:" \
        $(packages debian "$needed") >&2
fi
