"""Memory that all workers share, the containers that live in it, and how much of it there is."""
