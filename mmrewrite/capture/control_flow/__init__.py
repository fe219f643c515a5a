"""Turn Python's branches and loops into If and Loop, where a capture can't do without.

`syntax` rewrites a function so that its control flow goes through the calls in `runtime`, which run
as plain Python until they meet a symbolic condition or length. `conversion` decides which functions
need that.
"""
