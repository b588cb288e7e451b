"""The files that users write. Unknown keys are errors."""
