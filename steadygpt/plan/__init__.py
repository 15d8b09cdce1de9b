"""Planning a run before it starts: --minutes and --dry_run."""
