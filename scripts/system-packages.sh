#!/bin/sh
# Installs, with apt, what this machine lacks for one job: make, venv or test.
set -eu

python=${PYTHON:-python3}
missing=
need() { missing="$missing $*"; }
has() { command -v "$1" >/dev/null; }
fail() {
    echo "These Debian packages, or their equivalents, are needed:$missing" >&2
    echo "$1" >&2
    exit 1
}
# Debian leaves these parts out of its Python.
need_python() { need "$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')-$1"; }

case $1 in
make)
    has make || need make
    ;;
venv)
    "$python" --version >/dev/null
    "$python" -c 'import ensurepip' 2>/dev/null || need_python venv
    ;;
test)
    has g++ || need g++
    has git || need git
    # These build the exported library and its example, and run them for ARM.
    has cmake || need cmake
    has aarch64-linux-gnu-g++ || need g++-aarch64-linux-gnu
    has qemu-aarch64 || need qemu-user
    pkg-config --exists libjpeg libpng lcms2 2>/dev/null || need libjpeg-dev libpng-dev liblcms2-dev
    # pip compiles FFCV against these.
    pkg-config --exists opencv4 libturbojpeg 2>/dev/null ||
        need pkg-config libopencv-dev libturbojpeg0-dev libgl1 libglib2.0-0
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [ -e "$headers/Python.h" ] || need_python dev
    ;;
*)
    echo "The job must be make, venv or test, got '$1'." >&2
    exit 2
    ;;
esac
[ -n "$missing" ] || exit 0

has apt-get || fail "There is no apt-get here. Install them with your package manager, and try again."
sudo=
if [ "$(id -u)" != 0 ]; then
    has sudo || fail "There is no sudo here. Install them as root, and try again."
    sudo=sudo
fi
echo "Installing system packages:$missing"
$sudo apt-get update
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $missing
