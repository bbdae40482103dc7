# shellcheck shell=sh
# Keeps one value on a machine, with compare-and-swap. POSIX sh.
#
#   sh -c SCRIPT nodeferry NONCE FOLDER load
#   sh -c SCRIPT nodeferry NONCE FOLDER swap REVISION SIZE <VALUE
#
# The value is in the file `value.REVISION.NONCE` that the one empty file `head.REVISION.NONCE` points to.
# A swap writes a new value and renames the head. Of all who rename one name only the first finds it,
# and no name comes back. So there is no lock for a killed swap to leave behind.
nonce=$1 folder=$HOME/$2 verb=$3 revision=$4 size=$5
umask 077

say() { echo; echo "$nonce $*"; }

# Where sync takes no file, it writes back everything.
persist() { sync "$@" 2>/dev/null || sync; }

# A listing that races with a rename may show both names, or neither.
load() {
  [ -e "$folder" ] || { say empty; return; }
  cd "$folder" || exit
  tries=0
  while [ $((tries += 1)) -le 200 ]; do
    set -- head.*
    [ $# = 1 ] && [ -e "$1" ] || continue
    [ "$1" != head.0.first ] || { say empty; return; }
    stamp=${1#head.}
    # Once open, it can be read even if a swap removes it.
    { say found "${stamp%.*}"; exec cat; } <"value.$stamp"
  done 2>/dev/null
  say damaged
}

# The folder appears with its head. If another's came first, ours moves into it and is removed.
create() {
  mkdir -p "$folder.$nonce" && : >"$folder.$nonce/head.0.first" || exit
  persist "$folder.$nonce"
  mv "$folder.$nonce" "$folder" 2>/dev/null
  rm -rf "$folder.$nonce" "${folder:?}/${folder##*/}.$nonce"
  persist "${folder%/*}"
}

swap() {
  [ -e "$folder" ] || [ "$revision" != 0 ] || create
  cd "$folder" || exit
  stamp=$((revision + 1)).$nonce
  if ! cat >"value.$stamp"; then rm -f "value.$stamp"; exit 1; fi
  persist "value.$stamp" .
  set -- "head.$revision".*
  # Input that was cut short ends like any other.
  if ! { [ "$(wc -c <"value.$stamp" | tr -d ' ')" = "$size" ] && mv "$1" "head.$stamp"; }; then
    rm -f "value.$stamp"
    [ ! -e "$1" ] || { echo "the value did not arrive whole, or cannot be put in place" >&2; exit 1; }
    say stale
    return
  fi
  persist .
  # What earlier swaps wrote, and those that lost or were killed.
  for file in value.*; do
    number=${file#value.}
    [ "$file" = "value.$stamp" ] || [ "${number%.*}" -gt "${stamp%.*}" ] || rm -f "$file"
  done
  say stored
}

case $verb in
  load) load ;;
  swap) swap ;;
esac
