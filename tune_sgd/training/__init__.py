"""One rank's training: its state, the loop, the operator, schedules and metrics."""
