-- What tells this database from a copy of it: its server, its OID and its timeline.
CREATE FUNCTION lineage() RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    server text;
    timeline text;
BEGIN
    IF has_function_privilege('pg_control_system()', 'execute') THEN
        SELECT system_identifier INTO server FROM pg_control_system();
    END IF;
    IF NOT pg_is_in_recovery() THEN
        timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    END IF;
    RETURN jsonb_build_object(
        'server', server, 'timeline', timeline,
        'database', (SELECT oid::bigint FROM pg_database WHERE datname = current_database())
    );
END $$;

-- What control knows of each member's pulse. A change is conditional on `revision`.
CREATE TABLE pulses (
    database_id text   PRIMARY KEY REFERENCES members (database_id) ON DELETE CASCADE,
    revision    bigint NOT NULL,
    record      jsonb  NOT NULL
);

-- Addresses that a recovery has left behind, until whatever is there has been quarantined.
CREATE TABLE abandoned_addresses (
    ring_id     text        NOT NULL REFERENCES rings (id) ON DELETE CASCADE,
    url         text        NOT NULL,
    database_id text        NOT NULL,
    serial      bigint      NOT NULL,
    since       timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (url, database_id)
);

-- The lineage in which this database was last known to be the ring's one control. The other columns
-- are set while that is in doubt: the doubt's id, time and event, and the managers listed when it began.
CREATE TABLE ring_lineages (
    ring_id  text    PRIMARY KEY REFERENCES rings (id) ON DELETE CASCADE,
    lineage  jsonb,
    doubt    text,
    since    timestamptz,
    event    bigint,
    managers jsonb,
    detail   text,
    stopped  boolean NOT NULL DEFAULT false
);

-- Null if this database may act on the ring.
CREATE FUNCTION doubt_of(ring text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    known ring_lineages;
BEGIN
    SELECT * INTO known FROM ring_lineages WHERE ring_id = ring;
    RETURN CASE
        WHEN known.stopped THEN 'stopped'
        WHEN known.doubt IS NOT NULL OR (known.lineage IS DISTINCT FROM lineage() AND NOT pg_is_in_recovery())
            THEN 'watching'
    END;
END $$;

CREATE FUNCTION begin_doubt(ring text, reason text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    new_doubt text := gen_random_uuid();
BEGIN
    INSERT INTO ring_lineages (ring_id) VALUES (ring) ON CONFLICT DO NOTHING;
    UPDATE ring_lineages SET doubt = new_doubt, since = clock_timestamp(), detail = reason,
        managers = (SELECT coalesce(jsonb_agg(m), '[]') FROM (SELECT url, incarnation, protocol FROM managers) m)
    WHERE ring_id = ring AND doubt IS NULL;
    IF FOUND THEN
        PERFORM append_event('control_doubted', jsonb_build_object(
            'ring', (SELECT name FROM rings WHERE id = ring), 'doubt', new_doubt, 'message', reason
        ));
        UPDATE ring_lineages SET event = (SELECT last FROM event_counter) WHERE ring_id = ring;
    END IF;
END $$;
