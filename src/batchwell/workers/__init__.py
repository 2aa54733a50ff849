"""Starting, watching, replacing and stopping worker processes, and running one task."""
