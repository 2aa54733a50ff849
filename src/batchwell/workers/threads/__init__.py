"""Reading several samples at once, on threads of a worker or of the trainer."""
