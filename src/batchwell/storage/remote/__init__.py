"""Objects behind URLs, as the process that reads them sees them. Its `courier` makes the requests."""
