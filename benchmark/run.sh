#!/usr/bin/env bash
# One algorithm in both frameworks, on six MuJoCo tasks and three seeds, and then its table and figures.
# Further arguments go to the launcher, and FLAGS to the scripts:
#   FLAGS=--track benchmark/run.sh td3 --workers 4
cd "$(dirname "$0")/.." || exit
algorithm=${1:?give an algorithm, such as td3}
shift
scripts=("${algorithm}_continuous_action_jax" "${algorithm}_continuous_action")
status=0
for script in "${scripts[@]}"; do
    cleanrl benchmark --command "python cleanrl/$script.py ${FLAGS:-}" --num-seeds 3 \
        --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 InvertedPendulum-v4 Humanoid-v4 Pusher-v5 "$@" || status=$?
    ((status > 128)) && exit "$status" # stopped by a signal
done
[[ " $* " == *" --dry-run "* ]] && exit "$status"

runs_directory=$(python -c "
import shlex, sys
from cleanrl.${scripts[1]} import parse_args
print(parse_args(shlex.split(sys.argv[1])).runs_dir)" "${FLAGS:-}") || exit
runs_directory=${runs_directory/#\~/$HOME}
sweeps=("$runs_directory/${scripts[0]}"-* "$runs_directory/${scripts[1]}"-*)
results=$runs_directory/$algorithm-results
mkdir -p "$results"
set -eo pipefail
cleanrl report "${sweeps[@]}" | tee "$results/table.md"
cleanrl plot "${sweeps[@]}" --published benchmark/results/published.csv --output "$results/curves.png"
cleanrl plot "${sweeps[@]}" --x time --output "$results/time.png"
exit "$status"
