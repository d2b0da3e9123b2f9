# The protocol of Braun et al. (2026, arXiv:2610.09087), from their configs/reproduce.yaml:
#
#   torchrun --nproc-per-node 8 -m ulens_fast eval --config paper
#
# This project has not run it. It departs from their code in these ways:
# - The space is fitted on this project's corpus, with the norm's applied gain. For theirs, pass a
#   --space from `ulens-fast fit --lens MODEL --gain stored`.
# - The 1,000 questions are a simple random sample, and not their stratified one.
# - The instructions are worded differently. The graders match whole words, and never guess a
#   letter from loose text.
# - Seeds are pooled in one report, and answers that end without thinking are kept.

data: [mmlu-pro, omni-math-hard, supergpqa-hard, triviaqa]
limit: 1000
seeds: [41, 42, 43]
dtype: bfloat16
top_p: 0.95

models:
  - model: google/gemma-4-31B-it
    revision: 842da3794eaa0b77d5f08bae87a17459d91ff475
    block: 39
    think_end: "<channel|>"
    chat_template_kwargs: {enable_thinking: true}
    max_new_tokens: 65536
    temperature: 1.0
    top_k: 64

  - model: Qwen/Qwen3.5-27B
    revision: fc05daec18b0a78c049392ed2e771dde82bdf654
    block: 42
    think_end: "</think>"
    max_new_tokens: 65536
    temperature: 1.0
    top_k: 20

  - model: mistralai/Magistral-Small-2507
    revision: b3583a426ca23186681c4297926dfe9219be6161
    block: 26
    think_end: "[/THINK]"
    system_file: SYSTEM_PROMPT.txt
    prompt_format: "<s>[SYSTEM_PROMPT]{system}[/SYSTEM_PROMPT][INST]{question}[/INST][THINK]"
    max_new_tokens: 32768
    temperature: 0.7
    top_k: 0
