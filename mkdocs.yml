site_name: keras_nnip
site_description: Gaussian-process error bars for an ordinary Keras 3 network
strict: true
use_directory_urls: false  # so that the built site also opens from a folder

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Start here: index.md
  - Guide:
      - guide/regression.md
      - guide/counts.md
      - guide/classification.md
      - guide/unknown_inputs.md
      - guide/forecasts.md
      - guide/missing_targets.md
      - guide/survival.md
      - guide/guarantees.md
      - guide/more_data.md
      - guide/real_tables.md
      - guide/attaching.md
      - guide/networks.md
      - guide/monitoring.md
      - guide/sign_off.md
      - guide/serving.md
      - guide/sklearn.md
      - guide/backends.md
      - guide/migrating.md
  - Reference:
      - reference/api.md
      - reference/head.md
      - reference/production.md
      - reference/troubleshooting.md
  - Background:
      - background/method.md
      - background/benchmarks.md
      - background/regression_tables.md
      - background/classification_tables.md
      - background/architecture.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
