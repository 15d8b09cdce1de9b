"""The guarded update, the optimizers, the schedule, and what a step costs."""
