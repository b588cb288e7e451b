"""The search behind `attnprobe fix`. Start at `search.fix_run`.

It has three steps. `candidates` proposes fixes for each lost rule, `successive_halving` selects the best on one
part of the fillers, and `validation` accepts or refuses the winners on the fillers that were held out.

In this package a `target` is a `FixTarget`, which is a rule and the cells to work on. The model is called `model`.
"""
