"""What carries out tasks: one process, or a pool of Ray actors."""
