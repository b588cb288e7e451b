"""Second opinions on a reply: the model's own, and a judge's."""
