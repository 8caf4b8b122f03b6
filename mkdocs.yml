site_name: shardwise
use_directory_urls: false  # so that site/index.html works without a server
exclude_docs: tools/
hooks: [docs/tools/reference.py]

theme:
  name: material
  font: false  # they would come from another host
  features: [navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            members: false
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}

nav:
  - Start here:
      - index.md
      - engines.md
      - guide.md
      - migrating.md
      - clusters.md
      - slow-steps.md
  - Your own loop:
      - training.md
      - data.md
      - batch.md
      - checkpoints.md
      - launching.md
      - sharded-tensors.md
      - planning.md
  - Larger models:
      - fsdp.md
      - offload.md
      - quantized.md
      - large-vocabularies.md
      - long-sequences.md
      - experts.md
      - tensor-parallel.md
      - pipeline.md
      - xla.md
  - Other loops:
      - transformers.md
      - lightning.md
      - catalyst.md
      - command-line.md
      - fine-tuning-data.md
      - yaml.md
  - Reference:
      - api.md
      - options.md
      - other-tools.md
      - checkpoint-format.md
      - benchmarks.md
      - limits.md
  - Development:
      - architecture.md
      - testing.md
      - extending.md
