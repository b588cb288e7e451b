"""`fix`: chooses a change on some fillers, and proves it on others."""
