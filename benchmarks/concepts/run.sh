#!/usr/bin/env bash
# Everything in docs/other-directions-results.md: run.sh DATA RUN, from the repository's root. DATA holds
# goemotions.jsonl and reward_hacks.jsonl, and RUN is the TriviaQA run of ../quality/run.sh.
# FIXED_POINT=1 is faster on a CPU with AVX2. Without the sizes given here, all the data is used.
set -euo pipefail
data=$1 evaluation=$2
run() {
  python -m ${FIXED_POINT:+benchmarks.quality.fixed_point} "benchmarks.concepts.$1" "${@:2}" \
    --dtype float32 --passages 24 --passage-tokens 64
}

run emotions "$data/goemotions.jsonl" --sample 700
run reward_hacks "$data/reward_hacks.jsonl" --test-on 50 --response-tokens 128
run taxonomies "$evaluation"
run steering --alphas 0.03 0.1
run steering --model HuggingFaceTB/SmolLM3-3B --system "Think before you answer. /think" \
  --alphas 0.02 0.1 --window 10-59 --samples 6 --max-new-tokens 100
