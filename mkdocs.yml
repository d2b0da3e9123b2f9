site_name: ulens_fast
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  generate.py
  *.dot
  __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

nav:
  - Home: index.md
  - install.md
  - quick-start.md
  - Guides:
      - check-sources.md
      - check-json.md
      - gate-a-bot.md
      - set-a-threshold.md
      - own-decoder.md
      - other-directions.md
  - concepts.md
  - Serving:
      - serving.md
      - engines.md
      - decoding.md
  - troubleshooting.md
  - Reference:
      - Python API: api.md
      - Commands: cli.md
      - logs.md
      - evaluation.md
      - certificate.md
      - grading.md
      - reference.md
      - flags.md
      - identity.md
      - views.md
      - method.md
      - formats.md
  - Results:
      - grounding-results.md
      - results.md
      - comparisons.md
      - other-directions-results.md
  - Speed:
      - performance.md
      - kernels.md
  - limits.md
  - contributing.md
