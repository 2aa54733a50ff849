site_name: batchwell
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - moving.md
  - loader.md
  - waiting.md
  - order.md
  - resuming.md
  - failures.md
  - hdf5.md
  - events.md
  - images.md
  - lmdb.md
  - arrays.md
  - tar.md
  - parquet.md
  - storage.md
  - changed-files.md
  - augment.md
  - targets.md
  - recipes.md
  - gpu.md
  - inspect.md
  - frameworks.md
  - performance.md
  - troubleshooting.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            heading_level: 3
            docstring_options: {warnings: false}
