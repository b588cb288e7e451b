"""Gets trials answered, scored and stored."""
