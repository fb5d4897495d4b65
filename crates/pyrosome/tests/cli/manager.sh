#!/bin/sh
# Stands in for systemctl, loginctl and launchctl in service.rs. It notes each call, and runs $PROGRAM as the service.
cd "$HOME" || exit 1
echo "$*" >>calls

start() {
    "$PROGRAM" serve </dev/null >/dev/null 2>&1 &
    echo $! >pid
    echo started >>calls
}

stop() {
    [ -f pid ] || return 0
    kill "$(cat pid)"
    while ps -o stat= -p "$(cat pid)" | grep -qv Z; do sleep 0.05; done
    rm pid
}

case "$*" in
'--user show '*) if [ -f pid ]; then echo running; else echo dead; fi ;;
'--user restart '*) stop && start ;;
'--user stop '* | 'bootout '*) stop ;;
'show-user '*) if [ -f lingers ]; then echo yes; else echo no; fi ;;
*enable-linger*) touch lingers ;;
*disable-linger*) rm lingers ;;
'print gui/'*/pyrosome) [ -f pid ] && printf '\tstate = running\n' ;;
'bootstrap '*) [ -f "$3" ] && [ ! -f pid ] && start ;;
esac
