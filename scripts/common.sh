# shellcheck shell=bash disable=SC2034
# Places and small helpers that the scripts share. To be sourced.

top=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
trees=$top/build-test
cache=${XDG_CACHE_HOME:-$HOME/.cache}/pinion
# Two environments, since both MPIs install the same file names. Each has libfabric 2.x.
conda_openmpi=$cache/conda
conda_mpich=$cache/conda-mpich
# The toolchains of the portability stage.
conda_old_glibc=$cache/conda-old-glibc
arm64_root=$cache/arm64

die() {
  echo "${0##*/}: $*" >&2
  exit 2
}

# Prints the comment at the head of the script, and exits with the status $1.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&$(($1 == 0 ? 1 : 2))
  exit "$1"
}

# Sets `launcher` to what goes before a compiler's name.
use_ccache() {
  launcher=
  command -v ccache >/dev/null || return 0
  launcher="ccache "
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$top CCACHE_NOHASHDIR=1
}

# Prints, one to a line, the flags with which any file compiles from $top outside a configured tree. The
# paths that the build passes as macros become ".".
preprocessor_flags() {
  printf '%s\n' -I. -Isrc -Iinclude -Itest -DPACKAGE_VERSION='"0"' -DPACKAGE_STRING='"pinion"'
  git -C "$top" grep -ohE -e "-D[A-Z_]+='" -- '*Makefile.include' | sed 's/.$/"."/' | sort -u
}

require_isolation() { [ -n "${TEST_ISOLATED:-}" ] || die "run this under test/isolate or in the VM"; }

# Open MPI 5's daemons and NCCL's plugin refuse lo, so they get a loopback address on another interface.
add_second_interface() {
  require_isolation
  if ip link show second0 >/dev/null 2>&1; then return; fi
  ip link add second0 type veth peer name second1
  ip address add 127.0.2.1/24 dev second0
  ip link set second1 up
  ip link set second0 up
}

# check NAME COMMAND...: one TAP result. The command's output is shown only when it fails.
check() {
  local name=$1 output start=$SECONDS
  shift
  if output=$("$@" 2>&1); then
    echo "ok - $name ($((SECONDS - start)) s)"
  else
    # shellcheck disable=SC2001
    sed 's/^/# /' <<<"$output"
    echo "not ok - $name"
    failed=1
  fi
}

# says PHRASE...: whether the file $log has each of them. A phrase may be wrapped over lines.
says() {
  local phrase text
  text=$(tr -s '[:space:]' ' ' <"${log:?}")
  for phrase; do [[ $text = *"$phrase"* ]] || ! echo "missing: $phrase" || return; done
}

skip() { echo "ok - $1 # SKIP $2"; }
