-- The handoffs that this database is armed for, and where its ranges have gone. It changes with the
-- stamp. It is apart from `fences`, which processes of protocol 1 rewrite.
CREATE TABLE handoffs (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    arms     jsonb   NOT NULL DEFAULT '{}'
);
INSERT INTO handoffs DEFAULT VALUES;

-- A write takes the place of its point's earlier entries, so the log is no longer than the points that
-- were written. The id is new each time: a round drops only the ids that it pulled.
CREATE OR REPLACE FUNCTION enter_fence(expected bigint, logged bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(8244241983542425857);
    PERFORM FROM identity WHERE stamp = expected;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF cardinality(logged) > 0 THEN
        DELETE FROM changes WHERE ctid = ANY(ARRAY(
            SELECT c.ctid FROM unnest(logged) AS w (point),
                LATERAL (SELECT ctid FROM changes WHERE point = w.point LIMIT 16 FOR UPDATE SKIP LOCKED) c
        ));
        INSERT INTO changes (point) SELECT DISTINCT unnest(logged);
    END IF;
    RETURN true;
END $$;
