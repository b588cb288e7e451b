"""Applies a validated fix in an application. Start at `loaded_fix.LoadedFix`, which `attnprobe.load_fix` returns."""
