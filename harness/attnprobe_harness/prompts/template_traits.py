"""Tries a chat template on a few invented messages, to learn what it keeps of an agent's conversation."""

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message, tool_call
from attnprobe_harness.prompts.tokenizer import Tokenizer, Traits

_ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "find_weather", "description": "Sampletool.", "parameters": _ARGUMENTS},
}
QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": "Done."}


def sample_call(*ids: str) -> Message:
    calls = [tool_call(call_id, "find_weather", {"city": f"Samplecity{n}"}) for n, call_id in enumerate(ids)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def traits_of(tokenizer: Tokenizer) -> Traits:
    agent = tokenizer.with_tools([SAMPLE_TOOL])

    def shows(word: str, *messages: Message) -> bool:
        try:
            return word in agent.apply([QUESTION, *messages])
        except InputError:
            return False

    def used(*ids: str) -> list[Message]:
        results = [{"role": "tool", "content": "Sampleresult", "tool_call_id": call_id} for call_id in ids]
        return [sample_call(*ids), *results, ANSWER, QUESTION]

    try:
        refusal = (
            None if "Sampleresult" in agent.apply([QUESTION, *used("call00001")]) else "it leaves them out"
        )
    except InputError as error:
        refusal = str(error).partition("failed: ")[2]
    shows_calls = shows("Samplecity0", *used("call00001"))
    return Traits(
        tool_results=refusal,
        shows_tools=shows("find_weather"),
        shows_calls=shows_calls,
        parallel_calls=not shows_calls or shows("Samplecity1", *used("call00001", "call00002")),
        any_call_id=refusal is not None or shows("Sampleresult", *used("call_of_any_length")),
        later_system=shows("Samplenote", ANSWER, {"role": "system", "content": "Samplenote"}, QUESTION),
    )
