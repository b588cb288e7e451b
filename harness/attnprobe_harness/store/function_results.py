"""Stores what the user's own functions return in a live conversation, such as a tool's result.

Such a function may give another answer each time. Its first one is kept like a reply, so that it is found again by a
resumed run, and copied by a merge.
"""

import json
from collections.abc import Callable
from typing import Any

from attnprobe_harness.store import chunks
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import find_measured, packed_detail, timestamp_now


def remembered(run: RunFolder, key: str, compute: Callable[[], Any]) -> Any:
    """Return the JSON value that is stored under the key. If there is none, compute it and store it first."""
    if find_measured(run, key):
        return json.loads(chunks.unpack(run.database, packed_detail(run, key)["result"]))
    result = compute()
    with run.database:
        detail = {"raw_reply": "", "result": chunks.pack(run.database, json.dumps(result))}
        reply = {"timestamp": timestamp_now(), "model_version": "", "finish": "stop", "prompt_tokens": 0}
        run.insert("replies", {**reply, "request_id": key, "measures": "{}", "detail": json.dumps(detail)})
        run.insert(
            "measurements", {"measurement_id": key, "request_id": key, "spans": "{}", "measured": "{}"}
        )
    return result
