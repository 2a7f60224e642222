#!/usr/bin/env bash
# DDPG in both frameworks, on six MuJoCo tasks and three seeds. Arguments go to the launcher, and FLAGS to the scripts:
#   FLAGS=--track benchmark/ddpg.sh --workers 4
cd "$(dirname "$0")/.." || exit
for script in ddpg_continuous_action_jax ddpg_continuous_action; do
    cleanrl benchmark --command "python cleanrl/$script.py ${FLAGS:-}" --num-seeds 3 \
        --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 InvertedPendulum-v4 Humanoid-v4 Pusher-v5 "$@" || status=$?
    [[ ${status:-0} == 130 ]] && break # stopped
done
exit "${status:-0}"
