#!/bin/sh
# Installs those of the named Debian packages whose programs are missing, with apt or brew.
set -eu
PATH="$PATH:${SBIN_PATH-/usr/sbin:/sbin}"

has() { command -v "$1" >/dev/null 2>&1; }

installed() {
    case "$1" in
    chromium) has chromium || has chromium-browser || has google-chrome || [ -d "/Applications/Google Chrome.app" ] ;;
    prometheus) has prometheus && has promtool ;;
    prometheus-alertmanager) has prometheus-alertmanager || has alertmanager ;;
    *) has "$1" ;;
    esac
}

give_up() {
    echo "$1 Install these, then run make again:$missing" >&2
    exit 1
}

with_apt() {
    sudo=""
    if [ "$(id -u)" != 0 ]; then
        has sudo || give_up "Installing needs root, and there is no sudo."
        sudo=sudo
    fi
    new=""
    for package in $missing; do
        dpkg -s "$package" >/dev/null 2>&1 || new="$new $package"
    done
    echo "Installing with apt:$missing"
    # One broken source fails the update, while the others may still serve.
    $sudo apt-get update -qq || true
    # shellcheck disable=SC2086
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing ||
        give_up "apt could not install them."
    # Debian starts a server when it installs one. polybus runs its own, so these would only hold ports.
    has systemctl || return 0
    for package in $new; do
        if systemctl is-active --quiet "$package" 2>/dev/null; then
            echo "Stopping and disabling the system service $package, which apt has just started."
            $sudo systemctl disable --now --quiet "$package" || true
        fi
    done
}

with_brew() {
    for package in $missing; do
        case "$package" in
        nats-server | prometheus) brew install "$package" ;;
        redis-server) brew install redis ;;
        chromium) brew install --cask google-chrome ;;
        *) echo "brew has no $package; the tests that need it cannot run until you install it." >&2 ;;
        esac
    done
}

missing=""
for package in "$@"; do
    installed "$package" || missing="$missing $package"
done

if [ -z "$missing" ]; then
    exit 0
elif has apt-get; then
    with_apt
elif has brew; then
    with_brew
else
    give_up "There is neither apt nor brew here."
fi
