#!/usr/bin/env bash
# docs/comparisons.md, but for its last section: run.sh DATA OUT, from the repository's root. It resumes.
# DATA holds triviaqa.jsonl and arc_easy.jsonl. FIXED_POINT=1 is faster on a CPU with AVX2.
set -euo pipefail
data=$1 out=$2
trivia=$data/triviaqa.jsonl
run() { python -m ${FIXED_POINT:+benchmarks.quality.fixed_point} "$@"; }
evaluate() { run ulens_fast eval --dtype float32 --trace "$@"; }

evaluate --model HuggingFaceTB/SmolLM2-1.7B-Instruct --data "$trivia" --limit 1000 \
  --max-new-tokens 96 --batch-size 48 -o "$out/triviaqa"
evaluate --model HuggingFaceTB/SmolLM2-1.7B-Instruct --data "$data/arc_easy.jsonl" --limit 500 \
  --max-new-tokens 96 --batch-size 48 -o "$out/arc_easy"
evaluate --model HuggingFaceTB/SmolLM3-3B --data "$trivia" --limit 200 \
  --system "Think before you answer. /think" --max-new-tokens 1024 --batch-size 100 -o "$out/thinking"

# Three examples draw answers of a few words, the setting that Semantic Entropy was made for.
turn() { printf '<|im_start|>%s\n%s<|im_end|>\n' "$@"; }
brief=$(
  turn system "Answer with a name or a few words."
  turn user "Which planet is nearest to the Sun?" assistant Mercury
  turn user "Who painted The Night Watch?" assistant Rembrandt
  turn user "In which city is the Alhambra?" assistant Granada
  turn user "{question}"
  printf '<|im_start|>assistant'
)
evaluate --model HuggingFaceTB/SmolLM2-360M-Instruct --data "$trivia" --limit 300 \
  --instruction "" --prompt-format "$brief"$'\n' --max-new-tokens 16 --batch-size 100 -o "$out/rivals"
run benchmarks.quality.rivals "$out/rivals" "$trivia"
run ulens_fast eval --full --scored "$out/rivals/rivals.jsonl"

run benchmarks.quality.probes "$out/triviaqa" "$out/arc_easy"
run benchmarks.quality.stress "$out/triviaqa" "$trivia"
run benchmarks.quality.stress "$out/thinking" "$trivia"
