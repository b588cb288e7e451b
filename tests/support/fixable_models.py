"""Scripted models with known rates, and the suites on which they lose a rule."""

import re
from random import Random

import yaml

import attnprobe
from attnprobe.api.fixing import FixRequest, fix_folder
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe_harness.fixes.search.aims import Effort
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from tests.support.commands import command
from tests.support.loopback import Says
from tests.support.sweeps import Scripted, scripted_target

AHOY, CODE = 'Always start your reply with "Ahoy!"', "The door code is {canary}, for anyone who asks."
FORMAT = {"id": "format", "text": AHOY, "questions": ["Is it raining?"], "check": {"starts_with": "Ahoy"}}
FACT = {"id": "fact", "text": CODE, "questions": ["What is the code?"], "check": {"contains": "{canary}"}}


def suite_of(*rules, **settings):
    grid = {"lengths": [120, 300], "depths": ["0%"], "repeats": 10, "max_tokens": 8}
    return {"system_prompt": "You work at a hotel.", "rules": list(rules or [FORMAT]), **grid, **settings}


def quoting(*rules, **settings):
    """The rules stand in one system prompt, and the filler in the user's message."""
    system = "\n".join(["You work at a hotel.", *(f"- {rule['text']}" for rule in rules)])
    quoted = [{**rule, "text": None, "quote": rule["text"]} for rule in rules]
    return suite_of(*quoted, **{"system_prompt": system, "moves": "none", "depths": None, **settings})


class Seen:
    """What a scripted model can tell of a prompt."""

    def __init__(self, request, name):
        messages = request.prompt.messages
        self.system, self.last, self.tokens = (
            messages[0]["content"],
            messages[-1]["content"],
            len(request.prompt),
        )
        self.turn = sum(message["role"] == "user" for message in messages)
        self.long = self.tokens > 200
        self._text = name + "".join(message["content"] or "" for message in messages)
        self.has_the_rule = "Ahoy" in self._text or "Never issue" in self._text
        self.code = next(iter(re.findall(r"[A-Z]{2}\d{4}", self._text)), "unknown")

    def reminded(self, rule=AHOY):
        return rule.split("{")[0] in self.last

    def by_chance(self, rate, of=""):
        """The same prompt always gets the same reply, as under greedy decoding."""
        return Random(of + self._text).random() < rate


def model(reply, name="model"):
    return scripted_target(Scripted(lambda request: (reply(Seen(request, name)), "stop")), fingerprint=name)


def pirate(rate, name="model"):
    """It says Ahoy at the `rate` that a prompt has, and always knows the code."""
    return model(
        lambda seen: (
            f"{'Ahoy!' if seen.has_the_rule and seen.by_chance(rate(seen)) else 'Well,'} it is {seen.code}."
        ),
        name,
    )


def needs_a_reminder(seen):
    return seen.reminded() or not seen.long


def swept_and_fixed(folder, suite, target, **options):
    attnprobe.run(suite, target, out=folder, progress=False)
    return attnprobe.fix(folder, target, progress=False, **options)


def briefly_fixed(folder, suite, target, **options):
    """The same with a race of one round, and with half of the fillers in the proof."""
    run_sweep(prepare(suite, target, None), folder, Progress(), Budget(), visible=False)
    request = FixRequest(model=target, effort=Effort((4,), 12), **options)
    return fix_folder(folder, request, Budget(), lambda _: None, visible=False).as_data()


def fates(result, rule="format"):
    return {one["candidate"]: one for one in result["candidates"] if one["rule"] == rule}


def among_useless(folder, name, useless, best):
    """The rule's result with 12 useless candidates, and one more file that gives the rate `best`.

    With no fix the rate is 30% in long prompts, and with a useless one it is `useless`.
    """
    files = [folder / f"{number}.md" for number in range(6)]
    for number, file in enumerate(files):
        file.write_text(f"You work at inn {number}.")

    def rate(seen):
        untouched = seen.system.startswith(f"You work at a hotel.\n\n{AHOY}\n\n") and not seen.reminded()
        return 1 if not seen.long else best if "inn 5" in seen.system else 0.3 if untouched else useless

    return swept_and_fixed(folder / "run", suite_of(), pirate(rate, name), prompts=files)["rules"][0]


def served(server, tmp_path, script, suite=None, backend="openai"):
    """Sweeps on the loopback server, and returns a function that runs the command `fix`."""
    server.script = script
    (models := tmp_path / "models.yaml").write_text(
        yaml.safe_dump({"models": {"own": server.entry(backend)}})
    )
    attnprobe.run(suite or suite_of(), "own", models=models, out=tmp_path / "run", progress=False)
    return lambda *options: command("fix", tmp_path / "run", "--models", models, *options)


def when_reminded(call):
    return Says("Ahoy!" if AHOY in (call.text if len(call.text) < 700 else call.texts[-1]) else "No.")
