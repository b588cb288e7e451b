"""The gate's result, for CI and for chat."""
