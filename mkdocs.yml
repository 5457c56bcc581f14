site_name: mfu-monitor
site_description: How much of your accelerator does your PyTorch training use?

theme:
  name: material
  font: false  # the site fetches nothing from other hosts
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Monitor a run:
      - run.md
      - lightning.md
      - hugging-face.md
      - own-loop.md
      - generation.md
      - inference.md
      - distributed.md
      - long-runs.md
      - watch.md
      - wandb.md
      - report.md
  - Judge a run:
      - good-mfu.md
      - compare.md
      - cost.md
  - Make it faster:
      - explain.md
      - explain-modules.md
      - tune.md
      - batch-size.md
  - Measure and count:
      - devices.md
      - bench.md
      - flops.md
      - kernels.md
  - Look up:
      - faq.md
      - metrics.md
      - API: reference/api.md
      - Commands: reference/commands.md
      - formats.md
  - Background:
      - how-it-works.md
      - limits.md
      - measurements.md
  - Development:
      - development/index.md
      - development/one-step.md
      - development/extending.md
