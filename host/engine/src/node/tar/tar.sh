# shellcheck shell=sh
# Copies with tar, on a node where the agent cannot run. POSIX sh.
#
#   sh -c SCRIPT nodeferry NONCE kind|pack|unpack-file|unpack-folder PATH true|false
nonce=$1 verb=$2 path=$3 durable=$4
unset TAR_OPTIONS CDPATH
case $path in
  /*) ;;
  [~] | [~]/*) path=$HOME${path#?} ;;
  *) path=$HOME/$path ;;
esac

say() { echo; echo "$nonce $*"; }

fail() { echo "$*" >&2; exit 1; }

# Renames everything in folder $1 into folder $2, and never through a link.
merge() {
  for from in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    [ -e "$from" ] || [ -L "$from" ] || continue
    to=$2/${from##*/}
    if [ -d "$from" ] && [ ! -L "$from" ] && [ -d "$to" ] && [ ! -L "$to" ]; then
      (merge "$from" "$to") || return
    else
      if [ -d "$from" ] || [ -d "$to" ]; then rm -rf "$to" || return; fi
      mv -f "$from" "$to" || return
    fi
  done
}

[ "$verb" = kind ] || command -v tar >/dev/null || fail 'it has no tar program'
case $verb in
  kind | pack)
    if [ -d "$path" ]; then say folder; elif [ -e "$path" ]; then say file; else say missing; fi
    if [ "$verb" = pack ] && [ -e "$path" ]; then
      if [ -d "$path" ]; then cd "$path" && tar cf - .; else cd "${path%/*}/" && tar chf - "./${path##*/}"; fi || exit
      # Any prefix of an archive that ends between two files looks whole, so say that this one is.
      echo whole
    fi
    # Output can be cut short when its program exits, so stay until the host has it all.
    read -r _
    ;;
  unpack-*)
    if [ "$verb" = unpack-file ]; then folder=${path%/*}/; else folder=$path; fi
    staging=$folder/.nodeferry/tar-$nonce
    trap 'cd /; rm -rf "$staging"; rmdir "$folder/.nodeferry" 2>/dev/null' EXIT
    trap 'exit 1' HUP PIPE TERM
    mkdir -p "$staging" && cd "$staging" && tar xopf - || exit
    [ -e whole ] || fail 'the archive was cut short'
    if [ "$verb" = unpack-file ]; then mv -f data "$path"; else merge data "$folder"; fi || exit
    [ "$durable" = false ] || sync
    ;;
esac
