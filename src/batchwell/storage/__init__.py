"""What all sources that read files share: paths, fields, versions, byte ranges and caches."""
