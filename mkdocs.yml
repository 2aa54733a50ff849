site_name: batchwell
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start:
      - index.md
      - moving.md
      - frameworks.md
  - The loader:
      - loader.md
      - order.md
      - resuming.md
      - failures.md
      - waiting.md
  - Data:
      - sources.md
      - images.md
      - tar.md
      - parquet.md
      - hdf5.md
      - arrays.md
      - lmdb.md
      - events.md
      - storage.md
      - changed-files.md
      - inspect.md
  - Augmentation:
      - augment.md
      - targets.md
      - recipes.md
      - gpu.md
  - Reference:
      - troubleshooting.md
      - performance.md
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
