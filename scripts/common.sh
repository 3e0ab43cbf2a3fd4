# shellcheck shell=bash disable=SC2034
# Places and small helpers that the scripts share. To be sourced.

top=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/pinion
# Two environments, since both MPIs install the same file names. Each has libfabric 2.x.
conda_openmpi=$cache/conda
conda_mpich=$cache/conda-mpich

die() {
  echo "${0##*/}: $*" >&2
  exit 2
}

# Prints the comment at the head of the script, and exits with the status $1.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&$(($1 == 0 ? 1 : 2))
  exit "$1"
}

# Configures the directory $1 with the remaining arguments, unless that has been done already.
configure_once() {
  local directory=$1
  shift
  [ -f "$top/configure" ] || (cd "$top" && autoreconf -fi 2>&1 | { grep -Ev 'installing|^libtoolize' || true; })
  mkdir -p "$directory"
  if [ ! -f "$directory/Makefile" ] || [ "$(cat "$directory/arguments" 2>/dev/null)" != "$*" ]; then
    if [ -f "$directory/Makefile" ]; then make -s -C "$directory" clean >/dev/null; fi
    # A relative path keeps the checkout's own name, which may hold spaces, out of the Makefile.
    (cd "$directory" && "$(realpath --relative-to=. "$top")/configure" --quiet "$@") || return
    echo "$*" >"$directory/arguments"
  fi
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

skip() { echo "ok - $1 # SKIP $2"; }
