"""Asks a model for a structured verdict, and asks again at a lower temperature while it is malformed."""

from collections.abc import Callable

from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.config.self_report import StrictAnswer
from attnprobe_harness.contexts.requests import contents_of
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.jobs import Job
from attnprobe_harness.scoring.assessment import parse_answer
from attnprobe_harness.store.assessments import Assessment
from attnprobe_harness.store.replies import StoredReply


class StructuredQuery:
    def __init__(
        self, target: Target, form: type[StrictAnswer], max_tokens: int, temperature: float, attempts: int
    ) -> None:
        self._target, self._form, self._max_tokens = target, form, max_tokens
        self._schema = form.model_json_schema() if target.entry.structured_output else None
        self._temperatures = [round(temperature * (1 - n / max(attempts - 1, 1)), 4) for n in range(attempts)]
        self.recipe = digest(target.fingerprint, self._schema, max_tokens, self._temperatures)

    def ask(self, prompt: Prompt, record: Callable[[Assessment], None]) -> list[Job]:
        if len(prompt) + self._max_tokens > self._target.window:
            record(Assessment("context_overflow", None, []))
            return []
        return self._attempt(prompt, digest(*contents_of(prompt), prompt.spans), [], record)

    def _attempt(
        self, prompt: Prompt, hashed: str, earlier: list[str], record: Callable[[Assessment], None]
    ) -> list[Job]:
        temperature = self._temperatures[len(earlier)]
        target, seed = self._target, seed_from(hashed, len(earlier)) if temperature else None
        own_id = digest(target.fingerprint, self._schema, self._max_tokens, temperature, hashed, len(earlier))
        settings = (self._max_tokens, Sampling(temperature=temperature), target.tokenizer.stop, seed)
        request = Request(own_id, prompt, *settings, self._schema, has_shared_prefix=True)

        def then(reply: StoredReply) -> list[Job]:
            attempts = [*earlier, reply.measurement_id]
            if reply.finish not in ("stop", "length", "empty"):
                record(Assessment(reply.finish, None, attempts))
            elif (verdict := parse_answer(self._form, reply.response or "")) is not None:
                record(Assessment("ok", verdict, attempts))
            elif len(attempts) < len(self._temperatures):
                return self._attempt(prompt, hashed, attempts, record)
            else:
                record(Assessment("truncated" if reply.finish == "length" else "malformed", None, attempts))
            return []

        return [Job(request, then)]
