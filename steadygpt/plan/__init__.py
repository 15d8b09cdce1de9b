"""Planning a run for its --minutes, and estimating its time and memory."""
