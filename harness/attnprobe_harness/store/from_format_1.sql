-- Format 1 kept a reply's one measurement in the reply's own row, and under its id.

-- Renaming a table moves the references to it, except in legacy mode.
ALTER TABLE replies RENAME TO measurements;
PRAGMA legacy_alter_table = ON;
ALTER TABLE measurements RENAME TO replies;
PRAGMA legacy_alter_table = OFF;

CREATE TABLE measurements (
    measurement_id TEXT PRIMARY KEY,
    request_id TEXT NOT NULL REFERENCES replies,
    position INTEGER,
    spans TEXT NOT NULL,
    measured TEXT NOT NULL
);
-- What an engine or a server reported always has cached_tokens, and attention never has.
INSERT INTO measurements SELECT request_id, request_id, position, json_extract(detail, '$.spans'),
    iif(json_type(measures, '$.cached_tokens') IS NULL, measures, '{}') FROM replies ORDER BY rowid;
UPDATE replies SET measures = '{}' WHERE json_type(measures, '$.cached_tokens') IS NULL;
ALTER TABLE replies DROP COLUMN position;
ALTER TABLE replies ADD COLUMN sent TEXT;
ALTER TABLE replies ADD COLUMN tool_calls TEXT;
CREATE TABLE conversations (key TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE INDEX replies_sent ON replies (sent);
ALTER TABLE probes RENAME COLUMN request_id TO measurement_id;
ALTER TABLE trials RENAME COLUMN request_id TO measurement_id;
ALTER TABLE trials ADD COLUMN quoted INTEGER;
ALTER TABLE trials ADD COLUMN passes_without_markdown INTEGER;
CREATE VIEW measured_replies AS SELECT * FROM measurements JOIN replies USING (request_id);

ALTER TABLE interventions ADD COLUMN experiment TEXT;
