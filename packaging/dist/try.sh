#!/bin/sh
# try.sh ARCHIVE [OPTION...]: unpacks the archive and has it download a small model and answer with it.
# It uses nothing but a shell and tar, so that it can run on a bare system.
set -eu
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
tar -xf "$1" -C "$folder" --strip-components 1
shift
"$folder/bin/quern" check "$@"
answer=$("$folder/bin/quern" run smollm2:135m 'What is the capital of France?' --temperature 0 \
    --max-tokens 20 "$@" </dev/null)
echo "$answer"
case $answer in *Paris*) ;; *) exit 1 ;; esac
