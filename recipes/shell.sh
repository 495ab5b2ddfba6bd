#!/bin/sh
# A shell script, with gpuguard.io/checkpoint-signal: SIGUSR1.
#
#   shell.sh DIRECTORY STEPS
set -eu
checkpoint=$1/step steps=$2

interrupted=false
trap 'interrupted=true' USR1

step=0
if [ -f "$checkpoint" ]; then read -r step <"$checkpoint"; fi
# The trap runs once the command in the foreground has ended, so keep each step short.
while [ "$step" -lt "$steps" ] && ! $interrupted; do
	sleep 0.1
	step=$((step + 1))
	echo "step $step"
done

echo "$step" >"$checkpoint.new"
mv "$checkpoint.new" "$checkpoint"

report() { if [ -p /run/gpuguard/done ]; then echo "$1" >/run/gpuguard/done; fi; }
if [ "$step" -lt "$steps" ]; then
	report interrupted
	# In "train && publish", this keeps an unfinished result from being published.
	exit 143
fi
report finished
