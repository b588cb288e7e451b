"""Tests by intervention whether lost attention is why a rule fails.

Before the model runs, `cell_choice` picks a rule's worst cells, and `design` plans trials on them from the parts in
`interventions`. `planner` runs those trials. Afterwards `effects` measures what they changed, `verdict` and `cause`
apply the criteria, and `explanation` gathers the results, with the sentences from `wording`.

`observed` holds what the sweep shows without any intervention, and `custom` is behind `attnprobe.intervene`.
`history` has the tests of live conversations, which change the model's history and not its attention.
"""
