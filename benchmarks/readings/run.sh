#!/usr/bin/env bash
# Makes results/ and the bundled references afresh: run.sh TRIVIAQA_FILE WORK_FOLDER, from the
# repository's root. It resumes, and needs 20 GB of memory.
set -euo pipefail
for subject in SmolLM2-{135M,360M,1.7B} granite-3.3-2b SmolLM3-3B{,-unthinking}; do
  python -m benchmarks.readings.collect "$subject" "$1" "$2"
  python -m benchmarks.readings.other_spaces "$subject" "$2"
  python -m benchmarks.readings.pack "$subject" "$1" "$2"
done
