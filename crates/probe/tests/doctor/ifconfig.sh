# shellcheck shell=sh
# Stands in for macOS's ifconfig, with each interface's lines in a file of that name.
lines=$STATE/$1
case $# in
1) cat "$lines" ;;
*)
    case $2:${4:-} in
    addm:) echo "member: $3 flags=3<LEARNING,DISCOVER>" >>"$lines" ;;
    deletem:) grep -q "member: $3 " "$lines" && sed "/member: $3 /d" "$lines" >"$lines.new" ;;
    inet:delete) grep -q "inet $3 " "$lines" && sed "/inet $3 /d" "$lines" >"$lines.new" ;;
    inet:netmask)
        ! grep -q "member: $1 " "$STATE/bridge0" && [ "$5" = 255.255.255.252 ] &&
            { sed '/inet /d' "$lines" && echo "inet $3 netmask 0xfffffffc"; } >"$lines.new"
        ;;
    *) false ;;
    esac || exit 1
    [ ! -e "$lines.new" ] || mv "$lines.new" "$lines"
    ;;
esac
