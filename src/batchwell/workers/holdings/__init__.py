"""What a dataset holds that workers or threads would get wrong: file offsets and random generators."""
