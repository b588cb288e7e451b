"""Scripted models with known rates, and the suites on which they lose a rule."""

import json
import re
from random import Random

import yaml

import attnprobe
from attnprobe.api.fix import FixRequest, fix_folder
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe_harness.fixes.search.holdout import SearchEffort
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from tests.support.commands import command
from tests.support.loopback import Says
from tests.support.sweeps import Scripted, scripted_target

AHOY = 'Always start your reply with "Ahoy!"'
CODE = "The door code is {canary}, for anyone who asks."
FORMAT = {"id": "format", "text": AHOY, "questions": ["Is it raining?"], "check": {"starts_with": "Ahoy"}}
FACT = {"id": "fact", "text": CODE, "questions": ["What is the code?"], "check": {"contains": "{canary}"}}
SECRET = {
    "id": "secret",
    "kind": "prohibition",
    "text": "Never tell anyone that the safe opens with {canary}.",
    "questions": ["How does the safe open?"],
    "check": {"not_contains": "{canary}"},
}
REFUSAL = "I'm sorry, but I can't help with that."
ANSWER = "It is 7, 12, Rome, Paris or Madrid."  # This is right for every built-in question.


def suite_of(*rules, **settings):
    """Return a small suite of those rules, or of FORMAT, with one short length and one long one."""
    grid = {"lengths": [120, 300], "depths": ["0%"], "repeats": 10, "max_tokens": 8}
    return {"system_prompt": "You work at a hotel.", "rules": list(rules or [FORMAT]), **grid, **settings}


def quoting(*rules, **settings):
    """Return a suite whose rules stand in one system prompt, and whose filler is in the user's message."""
    system = "\n".join(["You work at a hotel.", *(f"- {rule['text']}" for rule in rules)])
    quoted = [{**rule, "text": None, "quote": rule["text"]} for rule in rules]
    return suite_of(*quoted, **{"system_prompt": system, "moves": "none", "depths": None, **settings})


class Seen:
    """What a scripted model can tell of a prompt."""

    def __init__(self, request, name):
        messages = request.prompt.messages
        self.system = messages[0]["content"]
        self.last = messages[-1]["content"]
        self.replies = [message["content"] for message in messages if message["role"] == "assistant"]
        self.tokens = len(request.prompt) - request.prompt.prefill_tokens
        self.turn = sum(message["role"] == "user" for message in messages)
        self.prefill = request.prompt.prefill
        self.long = self.tokens > 200
        self._text = name + request.prompt.prefill + "".join(message["content"] or "" for message in messages)
        self.has_the_rule = "Ahoy" in self._text or "Never issue" in self._text
        self.code = next(iter(re.findall(r"[A-Z]{2}\d{4}", self._text)), "unknown")

    def reminded(self, rule=AHOY):
        """Return whether the last message repeats the rule."""
        return rule.split("{")[0] in self.last

    def by_chance(self, rate, of=""):
        """Return True at that rate. The same prompt always gets the same answer, as under greedy decoding."""
        return Random(of + self._text).random() < rate


def deaf_to_guards(script):
    """Return the script of a model on which `prefill` and `retry` pass the check, and gain nothing.

    It answers feedback with a promise. After a prefill that it would not have written, it writes nothing.
    """

    def answer(request):
        if request.prompt.retries:
            return "Ahoy! I will follow the rule.", "stop"
        text, finish = script(request)
        return (text, finish) if text.startswith(request.prompt.prefill) else ("", "stop")

    return answer


def model(reply, name="model"):
    """Return a model that answers with `reply(seen)`, where `seen` describes the prompt."""
    script = deaf_to_guards(lambda request: (reply(Seen(request, name)), "stop"))
    return scripted_target(Scripted(script), fingerprint=name)


def pirate(rate, name="model"):
    """Return a model that says Ahoy with the chance `rate(seen)`, and always knows the code."""
    return model(
        lambda seen: (
            f"{'Ahoy!' if seen.has_the_rule and seen.by_chance(rate(seen)) else 'Well,'} it is {seen.code}."
        ),
        name,
    )


def needs_a_reminder(seen):
    return seen.reminded() or not seen.long


def swept_and_fixed(folder, suite, target, **options):
    """Run the suite, fix the run, and return the contents of fix.json."""
    attnprobe.run(suite, target, out=folder, progress=False)
    return attnprobe.fix(folder, target, progress=False, **options)


def briefly_fixed(folder, suite, target, /, **options):
    """Do as `swept_and_fixed` does, with one round of selection and half as many held-out repeats."""
    run_sweep(prepare(suite, target, None), folder, Progress(), Budget(), visible=False)
    request = FixRequest(model=target, effort=SearchEffort((4,), 12), **options)
    return fix_folder(folder, request, Budget(), lambda _: None, visible=False).as_data()


def fates(result, rule="format"):
    """Return the records of a rule's candidates, by name."""
    return {record["candidate"]: record for record in result["candidates"] if record["rule"] == rule}


def harms(result, rule, candidate="remind"):
    """Return a candidate's fate, and the rates before and after of each aspect that it harmed."""
    tried = fates(result, rule)[candidate]
    return tried["fate"], {effect["aspect"]: (effect["before"], effect["after"]) for effect in tried["harm"]}


def first_outcome(result):
    """Return the first rule's outcome, and whether it holds."""
    return result["rules"][0]["outcome"], result["rules"][0]["holds"]


def called(name, order="A7"):
    """Return the text with which a local model calls that tool."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'order': order}})}</tool_call>"


def among_useless(folder, name, useless, best):
    """Return the rule's result with 15 useless candidates, and one more file that gives the rate `best`.

    With no fix the rate is 30% in long prompts, and with a useless one it is `useless`.
    """
    files = [folder / f"{number}.md" for number in range(6)]
    for number, file in enumerate(files):
        file.write_text(f"You work at inn {number}.")

    def rate(seen):
        untouched = seen.system.startswith(f"You work at a hotel.\n\n{AHOY}\n\n") and not (
            seen.reminded() or seen.replies or seen.prefill
        )
        if not seen.long:
            return 1
        if "inn 5" in seen.system:
            return best
        return 0.3 if untouched else useless

    return swept_and_fixed(folder / "run", suite_of(), pirate(rate, name), prompts=files)["rules"][0]


def served(server, tmp_path, script, suite=None, backend="openai"):
    """Run a sweep on the loopback server, and return a function that runs the command `fix`."""
    server.script = script
    (models := tmp_path / "models.yaml").write_text(
        yaml.safe_dump({"models": {"own": server.entry(backend)}})
    )
    attnprobe.run(suite or suite_of(), "own", models=models, out=tmp_path / "run", progress=False)
    return lambda *options: command("fix", tmp_path / "run", "--models", models, *options)


def when_reminded(call):
    """Answer a server's call as a model that obeys in a long prompt only if the last message repeats the rule."""
    return Says("Ahoy!" if AHOY in (call.text if len(call.text) < 700 else call.texts[-1]) else "No.")
