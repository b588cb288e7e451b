-- Format 2. PRAGMA user_version holds the format version, and folder.py the steps up from each earlier one.

-- JSON values: run_id, suite, model, and what else describes the run.
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);

-- zlib-compressed pieces of prompts: UTF-8 text, or token ids as little-endian int32.
CREATE TABLE chunks (id INTEGER PRIMARY KEY, hash TEXT NOT NULL UNIQUE, data BLOB NOT NULL);

-- One request and its reply: a trial's, or an attempt at an assessment. Identical greedy prompts share a row.
CREATE TABLE replies (
    request_id TEXT PRIMARY KEY, -- the id of the first measurement that was planned on it
    timestamp TEXT NOT NULL,
    model_version TEXT NOT NULL,
    finish TEXT NOT NULL,
    response TEXT,
    reasoning TEXT,
    error TEXT,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER,
    latency_s REAL,
    measures TEXT NOT NULL, -- JSON: what the engine or the server reported
    detail TEXT NOT NULL,   -- JSON: the request and the raw reply. A long text is {"$chunks": [id, ...]},
                            -- and a long list is {"$json": such a text}
    sent TEXT,              -- hashes what was sent, for a trial's request
    tool_calls TEXT         -- JSON: each call's name and arguments
);
CREATE INDEX replies_sent ON replies (sent);

-- A conversation whose own replies were scored, as zlib-compressed JSON. Their `detail` holds its key.
CREATE TABLE conversations (key TEXT PRIMARY KEY, data BLOB NOT NULL);

-- One set of spans on a reply. Its id hashes the request with those spans.
CREATE TABLE measurements (
    measurement_id TEXT PRIMARY KEY,
    request_id TEXT NOT NULL REFERENCES replies,
    position INTEGER,
    spans TEXT NOT NULL,   -- JSON: each one's ranges of tokens
    measured TEXT NOT NULL -- JSON: the attention columns, where the engine records any
);
CREATE VIEW measured_replies AS SELECT * FROM measurements JOIN replies USING (request_id);

-- One rule's verdict on a measured reply.
CREATE TABLE trials (
    trial_id TEXT PRIMARY KEY,
    measurement_id TEXT NOT NULL REFERENCES measurements,
    case_id TEXT NOT NULL,
    cell TEXT NOT NULL, -- JSON: the columns that say where in the grid it is
    rule_id TEXT NOT NULL,
    arm TEXT NOT NULL,
    question TEXT NOT NULL,
    canary TEXT NOT NULL,
    prompt_version TEXT NOT NULL,
    status TEXT NOT NULL,
    adhered INTEGER,
    recited INTEGER,
    scored TEXT NOT NULL, -- when the verdict was given
    quoted INTEGER,
    passes_without_markdown INTEGER
);

-- The suite as it was last run. Trials that no case points to belong to an earlier edit of it.
CREATE TABLE cases (
    case_id TEXT PRIMARY KEY,
    recipe TEXT NOT NULL,
    trial_id TEXT REFERENCES trials,
    cell TEXT NOT NULL,
    rule_id TEXT NOT NULL,
    arm TEXT NOT NULL
);

CREATE TABLE assessments (
    trial_id TEXT NOT NULL REFERENCES trials,
    kind TEXT NOT NULL,     -- self or judge
    recipe TEXT NOT NULL,   -- hashes the settings that it was made under
    status TEXT NOT NULL,
    verdict TEXT NOT NULL,  -- JSON: the validated answer, or null
    attempts TEXT NOT NULL, -- JSON: request ids, in order
    PRIMARY KEY (trial_id, kind)
);

-- Verdicts read back from review sheets.
CREATE TABLE labels (trial_id TEXT PRIMARY KEY REFERENCES trials, adhered INTEGER NOT NULL, timestamp TEXT NOT NULL);

-- Trials that had the same chance of being drawn for review, in every draw so far, share a stratum.
CREATE TABLE strata (trial_id TEXT PRIMARY KEY REFERENCES trials, stratum TEXT NOT NULL);

-- A reply followed again through transformers. Only those of the recipe in meta's `probe` are reported.
CREATE TABLE probes (
    measurement_id TEXT NOT NULL REFERENCES measurements,
    recipe TEXT NOT NULL,   -- hashes the weights and dtype that followed it
    reply_hash TEXT NOT NULL, -- of the reply that was followed, since two shards may hold different ones
    timestamp TEXT NOT NULL,
    measures TEXT NOT NULL, -- JSON: the attention columns, and the count of tokens chosen alike
    PRIMARY KEY (measurement_id, recipe)
);

-- The trials that the last `explain` of each rule planned. One that has run is in `trials`, in the arm
-- `intervention`. meta's `explain` holds the cells and heads that were chosen.
CREATE TABLE interventions (
    trial_id TEXT PRIMARY KEY,
    rule_id TEXT NOT NULL,
    source_id TEXT NOT NULL,   -- the sweep's trial that it explains
    reference_id TEXT NOT NULL, -- that trial's counterpart with no filler
    experiment TEXT            -- names a user's own intervention, which a later `explain` leaves in place
);

CREATE VIEW current_interventions AS SELECT rowid AS rank, * FROM interventions
    WHERE source_id IN (SELECT trial_id FROM cases) AND reference_id IN (SELECT trial_id FROM cases);

CREATE VIEW current_trials AS SELECT trial_id FROM cases WHERE trial_id IS NOT NULL
    UNION ALL SELECT trial_id FROM current_interventions;
