"""Starting, watching, replacing and stopping worker processes."""
