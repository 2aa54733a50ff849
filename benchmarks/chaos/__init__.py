"""`make chaos`: random faults at random moments, with every batch compared with a calm run's."""
