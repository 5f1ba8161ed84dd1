-- `after` is the transaction that last ended a purge, until a vacuum has freed the room of its rows.
CREATE TABLE vacuum_due (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    after    xid
);
INSERT INTO vacuum_due DEFAULT VALUES;

-- The source of a move writes this table. Its first page is made now, since then the disk may be full.
INSERT INTO source_tokens VALUES (0, -1, 0);
DELETE FROM source_tokens WHERE copy = -1;
