site_name: quantcheck
site_dir: build/manual
use_directory_urls: false # so that the pages also open from a folder
hooks: [docs/hooks.py] # which gives each page its path in the repository
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

nav:
  - Home: README.md
  - docs/tutorial.md
  - How to:
      - docs/how-to/audit-a-model.md
      - docs/how-to/add-your-library.md
      - docs/how-to/add-a-recipe.md
      - docs/how-to/add-an-op.md
      - docs/how-to/run-the-matrix.md
      - docs/how-to/use-pytest.md
      - docs/how-to/debug-a-failure.md
      - docs/how-to/record-known-failures.md
      - docs/how-to/check-another-gpu.md
      - docs/how-to/check-a-graph-pass.md
      - docs/how-to/test-on-several-ranks.md
      - docs/how-to/mutate-your-code.md
      - docs/how-to/run-nightly.md
      - docs/how-to/benchmark.md
  - Concepts:
      - docs/concepts/overview.md
      - docs/concepts/numerics.md
      - docs/concepts/chains.md
      - docs/concepts/real-sizes.md
      - docs/concepts/checks.md
      - docs/concepts/offline.md
      - docs/concepts/simulation.md
      - docs/concepts/audits.md
      - docs/concepts/glossary.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/cli.md
      - docs/reference/catalogue.md
      - docs/reference/ops.md
      - docs/reference/variants.md
      - docs/reference/inputs.md
      - docs/reference/gpus.md
      - docs/reference/subjects.md
      - docs/reference/results.md
  - Reference implementation:
      - Modules: docs/implementation/modules.md
      - docs/implementation/grouped-linear.md
      - Kernels: docs/implementation/kernels.md
      - Llama and passes: docs/implementation/llama.md
  - Evidence:
      - docs/evidence/status.md
      - docs/evidence/findings.md
      - docs/evidence/detection-rate.md
      - docs/evidence/measurements.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it comes from another site, and Pygments does the job
  navigation_depth: 2
extra_css: [docs/site.css]

markdown_extensions:
  - mkdocs-click
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            line_length: 100
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            show_labels: false
            filters: ["!^_"]
