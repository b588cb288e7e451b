"""The part of attnprobe that needs no model weights. It is internal: users import from `attnprobe`."""
