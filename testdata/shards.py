"""Tar shards and Parquet files."""

import io
import tarfile


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """`members` is a dict of names and contents, or pairs of them. A content may be a `TarInfo`."""
    with tarfile.open(path, "w", format=format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            if isinstance(content, tarfile.TarInfo):
                content.name = name
                archive.addfile(content)
                continue
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def labelled_members(pictures, labels, first_key=0):
    """As in ImageNet's shards for WebDataset."""
    for key, (picture, label) in enumerate(zip(pictures, labels, strict=True), first_key):
        yield f"{key:07d}.cls", b"%d" % label
        yield f"{key:07d}.jpg", picture


def write_parquet(path, columns, rows_per_group=None, **options):
    """`columns` is a dict of lists or Arrow arrays."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table(columns), path, row_group_size=rows_per_group, **options)
    return path


def image_column(pictures):
    """As Hugging Face's datasets store images."""
    return [{"bytes": picture, "path": f"{number}.jpg"} for number, picture in enumerate(pictures)]
