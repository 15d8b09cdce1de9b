# The top-level modules of the running Python's standard library: a few megabytes, with no download.
source: "{stdlib}/*.py"
