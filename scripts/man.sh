#!/usr/bin/env bash
# Usage: man.sh EXECUTABLE OUTPUT
# Writes the man page. Its commands and options come from the executable's own help, so they cannot drift.
source "$(dirname "$0")/common.sh"

idem=$1
export LC_ALL=C

# Prints the options under the heading $2 in the help of the command $1.
options() {
    "$idem" "$1" --help | sed -nE "/^$2:\$/,/^\$/ {
        s/\\\\/\\\\e/g
        s/^  ((-., )?--[a-z-]+) ([^ ]*) +(.*)/.TP\\n\\\\fB\\1\\\\fR \\\\fI\\3\\\\fR\\n\\\\\\&\\4/p
    }"
}

commands() {
    echo ".SH COMMANDS"
    for command in $("$idem" --help | sed -nE 's/^  ([a-z]+) .*/\1/p'); do
        "$idem" "$command" --help | sed -nE '1s/^Usage: (.*)/.SS "\1"/p; 3p'
        options "$command" Options
    done
    echo '.SH "COMMON OPTIONS"'
    options info "Common options"
}

version=$("$idem" --version)
body=$(commands | sed 's/-/\\-/g')
template=$(sed "s/@VERSION@/$version/" packaging/idem.1.in)
printf '%s%s%s\n' "${template%@COMMANDS@*}" "$body" "${template#*@COMMANDS@}" >"$2"
