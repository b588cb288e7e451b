-- Format 1. PRAGMA user_version holds the format version.

-- JSON values: run_id, suite, model, and what else describes the run.
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);

-- zlib-compressed pieces of prompts: UTF-8 text, or token ids as little-endian int32.
CREATE TABLE chunks (id INTEGER PRIMARY KEY, hash TEXT NOT NULL UNIQUE, data BLOB NOT NULL);

-- One request and its reply. Identical greedy prompts share a row.
CREATE TABLE replies (
    request_id TEXT PRIMARY KEY,
    timestamp TEXT NOT NULL,
    model_version TEXT NOT NULL,
    finish TEXT NOT NULL,
    response TEXT,
    reasoning TEXT,
    error TEXT,
    position INTEGER,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER,
    latency_s REAL,
    attention TEXT NOT NULL, -- JSON: the attention columns
    detail TEXT NOT NULL     -- JSON: the request, with chunk ids for long values, and the raw reply
);

CREATE TABLE trials (
    trial_id TEXT PRIMARY KEY,
    request_id TEXT NOT NULL REFERENCES replies,
    case_id TEXT NOT NULL,
    rule_id TEXT NOT NULL,
    arm TEXT NOT NULL,
    length INTEGER,
    depth REAL,
    repeat INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    question TEXT NOT NULL,
    canary TEXT NOT NULL,
    prompt_version TEXT NOT NULL,
    status TEXT NOT NULL,
    adhered INTEGER,
    recited INTEGER
);

-- The suite as it was last run. Trials that no case points to belong to an earlier edit of it.
CREATE TABLE cases (
    case_id TEXT PRIMARY KEY,
    recipe TEXT NOT NULL,
    trial_id TEXT REFERENCES trials,
    rule_id TEXT NOT NULL,
    arm TEXT NOT NULL,
    length INTEGER,
    depth REAL,
    repeat INTEGER NOT NULL,
    sample INTEGER NOT NULL
);
