"""List files: a name on each line, perhaps with labels.

Start at `listing.read_list`. `text` gives lines, and `rows` cuts them into cells. From the first lines,
`anchor` finds a row that is a sample, `header` what stands above it, and `layout` the columns. `names` and
`labels` then gather every row.
"""
