"""The Python interface, and the only place that wires the engines and the harness together.

Each module holds one thing that a user does. Its public function, if `attnprobe` exports one, and the matching
command share the rest of the module.

    starters     demo and init
    sweep        plan and run
    trial        run_trial
    compare      compare
    reporting    report
    attention    probe, inspect, heads, tokens and load_attention
    explaining   explain and intervene
    fix          fix
    deployment   load_fix
    gating       gate
    scoring      score and review
    results      show, export and merge

`catalog`, `targets`, `options`, `shards` and `progress` serve them all. Slow imports, such as torch and matplotlib,
are made inside the functions that need them.
"""
