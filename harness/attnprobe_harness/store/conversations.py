"""The table of conversations whose own replies were scored. Each is stored once, whatever its length."""

import json
import zlib
from dataclasses import fields

from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.prompts.prompt import LoggedReply
from attnprobe_harness.store.folder import RunFolder


def add_conversation(run: RunFolder, logged: LoggedReply) -> None:
    if not run.database.execute("SELECT 1 FROM conversations WHERE key = ?", (logged.key,)).fetchone():
        whole = {field.name: getattr(logged.conversation, field.name) for field in fields(Conversation)}
        run.insert("conversations", {"key": logged.key, "data": zlib.compress(json.dumps(whole).encode())})


def read_logged(run: RunFolder, key: str, index: int) -> LoggedReply:
    if key not in _last_read:
        (data,) = run.database.execute("SELECT data FROM conversations WHERE key = ?", (key,)).fetchone()
        _last_read.clear()
        _last_read[key] = Conversation(**json.loads(zlib.decompress(data)))
    return LoggedReply(key, _last_read[key], index)


# Its replies are read one after another. The key hashes the content, so it holds in any run.
_last_read: dict[str, Conversation] = {}
