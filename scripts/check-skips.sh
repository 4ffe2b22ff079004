#!/usr/bin/env bash
# Usage: check-skips.sh REASON... <LOG
# Fails if the output of test.sh reports a skip whose line holds none of the reasons.
source "$(dirname "$0")/common.sh"

unexpected=$(grep --text -E '^(SKIPPED \[|\[ +SKIPPED +\])' | grep --text -vF "${@/#/--regexp=}" || true)
[[ -z $unexpected ]] || die "these skips were not expected:"$'\n'"$unexpected"
